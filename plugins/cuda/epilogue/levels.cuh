// Levels of several planes, with a bit of each word for a channel.
#pragma once

#include "layer.cuh"

// A level is the number of thresholds that a value reaches, and its digit d changes at every 2^d-th. So a threshold
// whose number ends in d zeros flips the digits from d down. `reached(k)` is a word whose bits tell that of the k-th,
// from 0, and `keep(plane, word)` gets each plane's in that same form.
template <Port kBits>
__forceinline__ void count_thresholds(auto reached, auto keep) {
  constexpr Port kCopy = kBits;
  if constexpr (kCopy.positional()) {
    decltype(reached(0)) digit{};
#pragma unroll
    for (int plane = kCopy.planes() - 1; plane >= 0; --plane) {
#pragma unroll
      for (int number = 1 << plane; number <= kCopy.thresholds(); number += 2 << plane) digit ^= reached(number - 1);
      keep(plane, digit);
    }
  } else {
#pragma unroll
    for (int plane = 0; plane < kCopy.planes(); ++plane) keep(plane, reached(plane));
  }
}

// Words that are counted side by side.
template <int Count>
struct Words {
  u32 at[Count];

  __forceinline__ void operator^=(const Words& other) {
    for (int i = 0; i < Count; ++i) at[i] ^= other.at[i];
  }
};

// Each channel's higher level. From the top digit down, a number drops out at the first in which it is the lower.
template <Port kBits, int Planes>
__forceinline__ void keep_higher(u32 (&own)[Planes], const u32 (&other)[Planes]) {
  constexpr Port kCopy = kBits;
  u32 own_in = ~0u, other_in = ~0u;
#pragma unroll
  for (int plane = Planes - 1; plane >= 0; --plane) {
    const u32 a = own[plane] & own_in, b = other[plane] & other_in;
    own[plane] = a | b;
    if constexpr (kCopy.positional()) own_in &= a | ~b, other_in &= b | ~a;
  }
}
