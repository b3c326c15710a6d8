// How a layer's work is divided into tiles, and the tiles among the host's threads.
#pragma once

#include "cpu/kernels.h"

namespace bnnrt {

// Some columns of consecutive output pixels: whole images, whole lines of one image, or a part of one line.
struct Tile {
  int64_t image;
  int y, x;
  int images, height, width;
  Pixels pixels;
  Columns columns;
};

// Calls visit(image, y, x) for each pixel, counted from the tile's first.
template <class Visit>
void for_pixels(const Tile& tile, Visit visit) {
  for (int image = 0; image < tile.images; ++image)
    for (int y = 0; y < tile.height; ++y)
      for (int x = 0; x < tile.width; ++x) visit(image, y, x);
}

// What one output pixel takes.
struct Cost {
  double cycles;    // roughly
  int64_t bytes;    // of scratch memory
  bool has_panels;  // then a tile needs enough pixels to pay for fetching the filters, and may take only some columns
  bool whole_lines = false;
};

class Tiling {
 public:
  Tiling(const Layer& layer, int64_t batch, Cost cost);

  int64_t size() const { return columns_.parts * images_.parts * lines_.parts * pixels_.parts; }
  int64_t tasks() const { return std::min(size(), tasks_); }
  Tile operator[](int64_t index) const;

 private:
  // An axis in nearly equal parts.
  struct Cut {
    int64_t length, parts;

    int64_t start(int64_t part) const { return length * part / parts; }
    int size(int64_t part) const { return start(part + 1) - start(part); }
  };

  int channels_;
  int64_t tasks_;
  Cut columns_, images_, lines_, pixels_;
};

// Enough for the threads to end together, and few enough that starting each one stays a small share of its time.
int64_t tasks_for(double cycles);

}  // namespace bnnrt
