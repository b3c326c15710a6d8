// From what the tensor cores count in a rolling block to a binary layer's sums, which are as in sums.cuh.
//
// An integer's bits are a subnormal float, which a fused multiply-add takes at full speed. So a sum is two of those:
// one adds the offset, at 2^-24 of its size, and a second the row's term. Doubled bits have no such term, and where a
// scale comes next, that makes up for the size (Layer::prescaled).
//
// Where a layer's sums are even and under 2048, halves hold them and both their terms exactly. If it only rounds or
// thresholds them (Layer::half_sums), they are then made two at a time, at 2^-11 of their size.
#pragma once

#include "epilogue/epilogue.cuh"

// `Constants` holds the offsets, a row for each border class.
template <class Layer, class Constants, int Pixels>
class Counts {
  static constexpr bool kDoubled = Layer::input_ring.doubled;
  static constexpr int kGain = kDoubled ? 2 : Layer::gains.match, kFanIn = Layer::window.area() * Layer::input.channels;
  static constexpr float kUnit = 1.f / Layer::gains.denominator;
  static constexpr bool kStaysSmall = Layer::prescaled || Layer::integer_sign;

 public:
  static constexpr bool kNeedsOnes = counts_ones<Layer>() && !kDoubled;

  // `column` is the lane's first.
  __forceinline__ void complete(EightChannels (&v)[Pixels], const Constants& constants, int column) const {
    u32 offsets[8], zero_points[8];
    for (u32& offset : offsets) offset = __float_as_uint(-0x1p-24f * kFanIn);
    for (int i = 0; Layer::gains.real && i < 8; i += 4)
      load<16>(zero_points + i, shared_address(&constants.table[Constants::kRows + Constants::kClasses][column + i]));
#pragma unroll
    for (int pixel = 0; pixel < Pixels; ++pixel) {
      read_offsets(offsets, constants, column, pixel);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& own = v[pixel][i];
        if constexpr (Layer::gains.real) {
          own = real_sum<Layer>(__float_as_uint(own), ones_of(pixel), zero_points[i], offsets[i]);
        } else {
          own = __fmaf_rn(own, 0x1p125f * (kGain * kUnit), __uint_as_float(offsets[i]));
          if (kNeedsOnes || !kStaysSmall) own = __fmaf_rn(own, 0x1p24f, row_term(pixel));
        }
      }
    }
  }

  __forceinline__ void complete(uint4 (&halves)[Pixels], const EightChannels (&v)[Pixels], const Constants& constants,
                                int column) const {
    const auto both = [](float value) { return to_halves(value, value); };
    u32 offsets[4];
    for (u32& offset : offsets) offset = both(-0x1p-11f * kFanIn);
#pragma unroll
    for (int pixel = 0; pixel < Pixels; ++pixel) {
      read_offsets(offsets, constants, column, pixel);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        u32& sums = (&halves[pixel].x)[i];
        sums = __byte_perm(__float_as_uint(v[pixel][2 * i]), __float_as_uint(v[pixel][2 * i + 1]), 0x5410);
        sums = multiply_add_halves(sums, kGain == 2 ? 0x74007400 : 0x78007800,  // the gain, times 2^13
                                   kDoubled ? offsets[i] : both(0x1p-11f * row_term(pixel)));
        if constexpr (!kDoubled) sums = add_halves(sums, offsets[i]);
        if constexpr (!kStaysSmall) sums = multiply_halves(sums, 0x68006800);  // 2^11
      }
    }
  }

  u32 ones[Pixels / 2][4] = {};  // pop(a), as a product's sums
  int classes[Pixels];

 private:
  int ones_of(int pixel) const { return ones[pixel / 2][pixel % 2 * 2]; }
  float row_term(int pixel) const { return kUnit * (Layer::gains.row * ones_of(pixel)); }

  // Most of a lane's pixels share theirs.
  template <int Words>
  __forceinline__ void read_offsets(u32 (&offsets)[Words], const Constants& constants, int column, int pixel) const {
    if constexpr (Constants::kClasses > 0) {
      const u32 address = shared_address(&constants.table[Constants::kRows + classes[pixel]][column]);
      for (int i = 0; i < Words; i += 4)
        if (pixel == 0)
          load<16>(offsets + i, address + 4 * i);
        else if constexpr (Constants::kClasses > 1)
          load_over<16>(offsets + i, address + 4 * i, classes[pixel] != classes[pixel - 1], 1);
    }
  }
};
