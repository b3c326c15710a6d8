// Which output pixel each row of the matrix product is.
#pragma once

#include "layer.cuh"

namespace bnnrt {

// Rows run over images, then lines, then pixels. Under a fused 2x2 pool they run over its windows instead, so that a
// window is two neighbouring quads' two rows: row g + 8 * half of sixteen is pixel (half, g % 2) of window g / 2.
template <class L>
struct Rows {
  static constexpr int kLine = L::fused_pool ? L::width / 2 : L::width;
  static constexpr int kPlaces = kLine * (L::fused_pool ? L::height / 2 : L::height);
  static constexpr int kPerImage = L::fused_pool ? 4 * kPlaces : kPlaces;

  // This lane's row `half` among the sixteen that start at `first`.
  static Site site(u32 first, int half) {
    const u32 g = threadIdx.x % 32 / 4;
    const u32 index = L::fused_pool ? first / 4 + g / 2 : first + g + 8 * half;
    const int image = index / kPlaces, y = index % kPlaces / kLine, x = index % kLine;
    return L::fused_pool ? Site{image, 2 * y + half, 2 * x + int(g % 2)} : Site{image, y, x};
  }
};

// Pixels whose windows lose the same taps to the padding form a border class. Along an axis, those from `first` to
// `last` lose none, and each of the others is a class of its own.
struct Interior {
  int first, last, classes;

  constexpr int class_of(int position) const { return least(position, first) + most(0, position - last); }
};

template <class L>
int border_class(Site site) {
  return L::interior_y.class_of(site.y) * L::interior_x.classes + L::interior_x.class_of(site.x);
}

}  // namespace bnnrt
