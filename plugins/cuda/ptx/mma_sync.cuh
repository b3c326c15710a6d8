// One warp's product of 16 rows by 8 columns over one slice, in the fragments that mma.cuh describes.
#pragma once

#include "layer.cuh"

enum class Math { kBits, kXorBits, kHalf, kBfloat };  // pop(a & b) and pop(a ^ b) sum as int, the others as float

namespace turing {

inline void add_differences(u32* d, const u32 (&a)[4], u32 b0, u32 b1) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k128.row.col.s32.b1.b1.s32.xor.popc {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])
        : "r"(a[i]), "r"(i < 2 ? b0 : b1));
}

// Only layers in groups, or with other weights than ±1, need this. For each bit, a + b + (a ^ ~b) = 2 (a & b) + 1.
inline void add_matches(u32* d, const u32 (&a)[4], u32 b0, u32 b1) {
  u32 total[4] = {};
  add_differences(total, a, 0, 0);
  add_differences(total, {}, b0, b1);
  add_differences(total, a, ~b0, ~b1);
  for (int i = 0; i < 4; ++i) d[i] += total[i] / 2 - 128;
}

inline void add_halves(u32* d, const u32 (&a)[4], u32 b0, u32 b1) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
}

// These tensor cores have no bfloat16, and a half lacks its range, so the quad's lanes trade operands and multiply.
__noinline__ uint4 add_bfloats(uint4 sums, uint4 a, u32 b0, u32 b1) {
  float* d = reinterpret_cast<float*>(&sums);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int word = i % 4, chunk = i / 4;
    u32 rows[2], columns[2];
    for (int j = 0; j < 2; ++j) {
      rows[j] = __shfl_sync(kWholeWarp, (&a.x)[2 * chunk + j], word, 4);
      columns[j] = __shfl_sync(kWholeWarp, chunk ? b1 : b0, threadIdx.x % 4 * 8 + 4 * j + word);
    }
    for (int j = 0; j < 4; ++j) {
      d[j] = fmaf(__uint_as_float(rows[j / 2] << 16), __uint_as_float(columns[j % 2] << 16), d[j]);
      d[j] = fmaf(__uint_as_float(rows[j / 2] & 0xFFFF0000), __uint_as_float(columns[j % 2] & 0xFFFF0000), d[j]);
    }
  }
  return sums;
}

}  // namespace turing

// `d` holds the bits of four ints or floats.
template <Unit kUnit, Math kMath>
__forceinline__ void mma_sync(u32* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define BNNRT_MMA(shape, types)                                                                            \
  asm("mma.sync.aligned." shape ".row.col." types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kUnit != Unit::kTuring) {
    static_assert(kMath != Math::kXorBits);
    if constexpr (kMath == Math::kBits) BNNRT_MMA("m16n8k256", "s32.b1.b1.s32.and.popc");
    if constexpr (kMath == Math::kHalf) BNNRT_MMA("m16n8k16", "f32.f16.f16.f32");
    if constexpr (kMath == Math::kBfloat) BNNRT_MMA("m16n8k16", "f32.bf16.bf16.f32");
  } else if constexpr (kMath == Math::kXorBits) {
    turing::add_differences(d, a, b0, b1);
  } else if constexpr (kMath == Math::kBits) {
    turing::add_matches(d, a, b0, b1);
  } else if constexpr (kMath == Math::kHalf) {
    turing::add_halves(d, a, b0, b1);
  } else {
    const uint4 sums = turing::add_bfloats({d[0], d[1], d[2], d[3]}, {a[0], a[1], a[2], a[3]}, b0, b1);
    d[0] = sums.x, d[1] = sums.y, d[2] = sums.z, d[3] = sums.w;
  }
#undef BNNRT_MMA
}
