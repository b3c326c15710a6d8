// From the bytes of a uint8 image to the halves that are multiplied: plugins/specialiser/passes/pixels.py has the
// algebra.
#pragma once

#include "ptx/halves.cuh"

// The bits of the half that is added to a channel's byte: minus its centre inside the image, and its fill outside it,
// where the byte reads as zero.
struct Centring {
  u32 inside, outside;
};

// `inside` is all ones or zero. Predicates are too few: ptxas fails where a stage's loads and addends share theirs.
template <class Layer>
__forceinline__ u32 addend(u32 channel, u32 inside) {
  const Centring own = Layer::centring[channel % (sizeof Layer::centring / sizeof(Centring))];
  return select_bits(inside, own.inside, own.outside);
}

// Byte `low` of `a` and byte `high` of `b`, plus two addends. Set into the significand of 1024, a byte adds to it.
__forceinline__ u32 centred_halves(u32 a, int low, u32 b, int high, u32 addends) {
  constexpr u32 k1024 = 0x64006400;
  const u32 bytes = __byte_perm(a, b, low | (4 + high) << 8) & 0x00FF00FF;
  return add_halves(subtract_halves(bytes | k1024, k1024), addends);
}
