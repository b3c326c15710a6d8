// Which output pixel each row of the matrix product is.
#pragma once

#include "layer.cuh"

// How many of them there are: `line` and `places` count pixels, or a pool's windows. See tile_scheduler.cuh for the
// rest.
struct Raster {
  Size line, places, rows, period, image_stride;
};

// Rows run over images, then lines, then pixels. Under a 2x2 pool, of the bits or of the values, they run over its
// windows instead, so that a window is two neighbouring quads' two rows: row g + 8 * half of sixteen is pixel (half, g
// % 2) of window g / 2.
template <class Layer>
struct Rows {
  static constexpr Size kLine = Layer::raster.line, kPlaces = Layer::raster.places, kPerImage = Layer::raster.rows;

  static Site site_of(u32 row) {
    const u32 index = Layer::window_rows ? row / 16 * 4 + row % 8 / 2 : row;
    const int image = index / kPlaces, y = index % kPlaces / kLine, x = index % kLine;
    return Layer::window_rows ? Site{image, 2 * y + int(row / 8 % 2), 2 * x + int(row % 2)} : Site{image, y, x};
  }

  // This lane's row `half` among the sixteen that start at `first`.
  static Site site(u32 first, int half) {
    Site site = site_of(first / 16 * 16 + threadIdx.x % 32 / 4 + 8 * half);
    if (is_multiple(kPerImage, 16))
      site.image = first / kPerImage;  // the same, but visibly one value for the whole warp
    return site;
  }

  // Both of them. One that is past the batch is not `live`, and reads the last image.
  static void clamped_sites(u32 first, int batch, Site (&sites)[2], bool (&live)[2]) {
    for (int half = 0; half < 2; ++half) {
      sites[half] = site(first, half);
      live[half] = sites[half].image < batch;
      sites[half].image = min(sites[half].image, batch - 1);
    }
  }
};

// Pixels whose windows lose the same taps to the padding form a border class. Along an axis, those from `first` to
// `last` lose none, and each of the others is a class of its own.
struct Interior {
  int first, last, classes;

  constexpr int class_of(int position, Slide, Size) const { return least(position, first) + most(0, position - last); }
};

// Along an axis that varies, a window may pass both ends at once. So a class is the taps that it loses at each.
struct Losses {
  int before, after, classes;

  __forceinline__ int class_of(int position, Slide slide, Size length) const {
    const auto taps = [&](int pixels, int at_most) { return min(ceil_div(max(0, pixels), slide.dilation), at_most); };
    return taps(-slide.input(position, 0), before) * (after + 1) +
           taps(slide.input(position, slide.size - 1) + 1 - length, after);
  }
};

template <class Layer>
int border_class(Site site) {
  return Layer::interior_y.class_of(site.y, Layer::window.y, Layer::input.height) * Layer::interior_x.classes +
         Layer::interior_x.class_of(site.x, Layer::window.x, Layer::input.width);
}
