// Lays out what a tile's windows see, padding and all, so that no kernel meets a border or a host's layout.
#pragma once

#include "cpu/tiling.h"

namespace bnnrt {

// An input, as a window slides over it.
template <class T>
struct View {
  const Window& window;
  int height, width, depth;
  T padding;
  bool joins_taps;            // whether taps that are adjacent in memory make one line
  const T* tensor = nullptr;  // if a kernel can read it as it lies
};

template <class T>
class Stage {
 public:
  // Calls read(pixels, rows) for each run of the input that it needs.
  template <class Read>
  Windows<T> windows(const View<T>& view, const Tile& tile, Read read) {
    const Span y(view.window.y, tile.y, tile.height, view.height), x(view.window.x, tile.x, tile.width, view.width);
    const int64_t depth = view.depth, first = (tile.image * view.height + y.start) * view.width + x.start;
    const bool padded = y.padded() || x.padded();
    if (view.tensor && !padded) return sliding(view, tile, view.tensor + first * depth, view.height, view.width);
    const double footprint = double(tile.images) * y.length * x.length;
    if (footprint > 2. * tile.pixels.count * view.window.taps()) return gathered(view, tile, read);

    T* const image = image_.take(footprint * depth);
    if (padded) std::fill_n(image, int64_t(footprint) * depth, view.padding);
    // Whole lines follow one another both here and in the tensor, and so do whole images.
    const int lines = x.whole(view.width) ? std::max<int>(1, y.last - y.first) : 1;
    const int images = x.whole(view.width) && y.whole(view.height) ? tile.images : 1;
    for (int64_t i = 0; i < tile.images && x.first < x.last; i += images)
      for (int64_t line = y.first; line < y.last; line += lines)
        read(Pixels{first + (i * view.height + line) * view.width + x.first, int(images * lines * (x.last - x.first))},
             Rows<T>{image + ((i * y.length + line) * x.length + x.first) * depth, depth});
    return sliding(view, tile, image, y.length, x.length);
  }

 private:
  // The inputs under some outputs, along one axis. From `first` to `last`, they are inside the image.
  struct Span {
    Span(const Slide& slide, int output, int count, int size)
        : start(slide.input(output, 0)),
          length(slide.input(output + count - 1, slide.size - 1) + 1 - start),
          first(std::max<int64_t>(0, -start)),
          last(std::min(length, size - start)) {}

    bool padded() const { return first > 0 || last < length; }
    bool whole(int size) const { return start == 0 && length == size; }

    int64_t start, length, first, last;
  };

  // A window that is mostly gaps gets a copy of its own.
  template <class Read>
  Windows<T> gathered(const View<T>& view, const Tile& tile, Read read) {
    const auto& [down, along] = view.window;
    const int64_t size = int64_t(tile.pixels.count) * view.window.taps() * view.depth;
    T *const image = image_.take(size), *next = image;
    std::fill_n(image, size, view.padding);
    for_pixels(tile, [&](int i, int row, int column) {
      for (int tap = 0; tap < view.window.taps(); ++tap, next += view.depth) {
        const int y = view.window.y.input(tile.y + row, tap / view.window.x.size);
        const int x = view.window.x.input(tile.x + column, tap % view.window.x.size);
        if (y >= 0 && y < view.height && x >= 0 && x < view.width)
          read(Pixels{((tile.image + i) * view.height + y) * view.width + x, 1}, Rows<T>{next, view.depth});
      }
    });
    const Window dense{{down.size}, {along.size}};
    const Tile apart{0, 0, 0, tile.pixels.count, 1, 1, tile.pixels, tile.columns};
    return sliding({dense, 0, 0, view.depth, view.padding, view.joins_taps}, apart, image, down.size, along.size);
  }

  // `image` is where the tile's first window begins, among images of this size.
  Windows<T> sliding(const View<T>& view, const Tile& tile, const T* image, int64_t height, int64_t width) {
    const Slide down = view.window.y, along = view.window.x;
    const int64_t depth = view.depth, rows = round_up(tile.pixels.count, kRowUnit);
    const int joined = view.joins_taps && along.dilation == 1 ? along.size : 1, count = view.window.taps() / joined;
    int64_t *const origins = places_.take(rows + count), *next = origins;
    for_pixels(tile, [&](int i, int64_t y, int64_t x) {
      *next++ = ((i * height + y * down.stride) * width + x * along.stride) * depth;
    });
    next = std::fill_n(next, rows - tile.pixels.count, 0);
    for (int64_t y = 0; y < down.size; ++y)
      for (int64_t x = 0; x < along.size; x += joined)
        *next++ = (y * down.dilation * width + x * along.dilation) * depth;
    return {image, origins, tile.pixels.count, origins + rows, count, joined * view.depth};
  }

  Scratch<T> image_;
  Scratch<int64_t> places_;
};

}  // namespace bnnrt
