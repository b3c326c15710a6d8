// A stem's float32 as one half, or in `exact` as two.
//
// To be split, a sample is scaled by the power of two that brings its largest magnitude to 2^14. Its filters are below
// 2^14 too, which the sums' scale undoes along with the sample's.
#pragma once

#include "kernels/sample_range.cuh"

struct SampleScale {
  float of_pixels = 1, of_sums = 1;

  SampleScale() = default;

  // By a whole warp. It goes as far as a float can undo it.
  __forceinline__ SampleScale(const char* ranges, int image) {
    const u32 part = reinterpret_cast<const u32*>(ranges)[image * kRangeParts + threadIdx.x % kRangeParts];
    const int exponent = max(int(largest_in_warp(part) >> 23) - 127, -113);
    of_pixels = ldexpf(1, 14 - exponent), of_sums = ldexpf(1, exponent - 28);
  }
};

// From the bits of two floats.
template <int Parts>
__forceinline__ void split_into_halves(u32 (&parts)[Parts], const u32* pair, float scale) {
  float low = __uint_as_float(pair[0]), high = __uint_as_float(pair[1]);
  if constexpr (Parts > 1) low *= scale, high *= scale;
#pragma unroll
  for (u32& part : parts) part = to_halves(low, high), low -= from_half(part), high -= from_half(part >> 16);
}
