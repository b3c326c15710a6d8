// From what the tensor cores count to a binary layer's sum. plugins/specialiser/problems/planes.py has the algebra:
//   sum = (match * count + row * pop(a) + offset) / denominator,
// where the offset depends only on the channel and the pixel's border class.
#pragma once

#include "mainloop/operand.cuh"

struct Gains {
  int match, row, denominator;
  bool real;    // then the offsets are floats, and a last row of them holds the filters' zero points
  bool masked;  // then pop(a) is the top half of the count
};

template <class Layer>
constexpr bool counts_ones() {
  for (const Term& term : Layer::terms)
    if (term.counted) return true;
  return false;
}

template <class Layer>
constexpr int kBorderClasses = Layer::interior_y.classes * Layer::interior_x.classes;

template <class Layer>
__forceinline__ float real_sum(u32 count, int ones, u32 zero_point, u32 offset) {
  if constexpr (Layer::gains.masked) ones = count >> 16, count &= 0xFFFF;
  const float products = Layer::gains.match * int(count) + Layer::gains.row * ones, inputs = Layer::input.gain() * ones;
  return __fadd_rn(__fsub_rn(products, __fmul_rn(__uint_as_float(zero_point), inputs)), __uint_as_float(offset));
}
