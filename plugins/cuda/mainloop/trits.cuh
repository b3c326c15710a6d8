// Activations among -1, 0 and +1, as the places of their +1s and of their -1s. Then one product serves every encoding,
// and what lies past a head's channels or past the last token is simply zero.
#pragma once

#include "epilogue/channels.cuh"

struct alignas(8) Trits {
  u32 plus, minus;
};

// From a word of the first plane and one of the last, which may be the same. Only the places in `real` count.
template <Encoding kEncoding>
__forceinline__ Trits as_trits(u32 first, u32 last, u32 real = ~0u) {
  return {first & last & real, kEncoding == Encoding::kFlags ? 0 : ~(first | last) & real};
}

// Up to 32 channels of a pixel: `count` of them, from a multiple of Grain on.
template <Port kTensor, int Grain>
__forceinline__ Trits read_trits(const char* tensor, Site site, int channel, int count) {
  constexpr Port kPort = kTensor;
  const u32* words = reinterpret_cast<const u32*>(tensor + offset_of<kPort>(site, 0));
  const int low = min(channel / 32, kPort.words() - 1), high = min(low + 1, kPort.words() - 1);
  const auto plane = [&](int index) {
    const u32* own = words + index * kPort.words();
    return Grain % 32 == 0 ? own[low] : __funnelshift_r(own[low], own[high], channel);
  };
  return as_trits<kPort.encoding>(plane(0), plane(kPort.planes() - 1), __funnelshift_lc(~0u, 0, max(count, 0)));
}

inline int dot(Trits a, Trits b) {
  return __popc(a.plus & b.plus | a.minus & b.minus) - __popc(a.plus & b.minus | a.minus & b.plus);
}

// A warp's 32x32 bits: lane i ends with bit i of each lane's word.
inline u32 transposed(u32 word) {
#pragma unroll
  for (u32 distance = 16, low = 0xFFFF; distance; distance /= 2, low ^= low << distance) {
    const u32 other = __shfl_xor_sync(kWholeWarp, word, distance);
    word = threadIdx.x & distance ? word & ~low | other >> distance & low : word & low | other << distance & ~low;
  }
  return word;
}
