// Matrix products: a team of warps multiplies rows held in registers by filters held in shared memory.
//
// One step covers 32 bytes of K, whether those are 256 bits or 16 halves. All the instructions lay their operands out
// alike, which is why one kernel serves them. With g = lane / 4 and t = lane % 4, a warp has 16 rows, and a lane holds
//   a[2 * chunk + half]          word t of the step's 16-byte chunk, in row g + 8 * half
//   d[4 * block + 2 * half + e]  column 8 * block + 2 * t + e of that row.
// Filters lie as [block of 8 columns][chunk][column][16 bytes].
#pragma once

#include "layer.cuh"

namespace bnnrt {

enum class Math { kBits, kHalf, kBfloat };  // bits sum pop(a & b) as int; the others sum as float

// m16n8: `d` holds the bits of four ints or floats.
template <Math kMath>
__forceinline__ void mma_sync(u32* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define BNNRT_MMA(shape, types)                                                                            \
  asm("mma.sync.aligned." shape ".row.col." types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kMath == Math::kBits)
    BNNRT_MMA("m16n8k256", "s32.b1.b1.s32.and.popc");
  else if constexpr (kMath == Math::kHalf)
    BNNRT_MMA("m16n8k16", "f32.f16.f16.f32");
  else
    BNNRT_MMA("m16n8k16", "f32.bf16.bf16.f32");
#undef BNNRT_MMA
}

// sm_80 and later: each warp reads the filters for itself.
template <Math kMath, int Columns, int Chunks>
class WarpProduct {
 public:
  explicit WarpProduct(const void* filters)
      : row_(shared_address(filters) + threadIdx.x % 32 / 16 * Chunks * 128 + threadIdx.x % 16 * 16) {}

  void begin() const {}
  void end(u32 (&)[Columns / 2]) const {}

  template <bool Accumulate>
  __forceinline__ void step(u32 (&d)[Columns / 2], const u32 (&a)[4], int step) const {
#pragma unroll
    for (int block = 0; block < Columns / 8; block += 2) {
      u32 b[4];
      load_matrices(b, row_ + (block * Chunks + 2 * step) * 128);
      if constexpr (!Accumulate)
        for (int i = 0; i < 8; ++i) d[4 * block + i] = 0;
      mma_sync<kMath>(d + 4 * block, a, b[0], b[1]);
      mma_sync<kMath>(d + 4 * block + 4, a, b[2], b[3]);
    }
  }

 private:
  u32 row_;
};

// sm_90a: four warps share one asynchronous instruction, which reads the filters once for all of them.
template <Math kMath, int Columns, int Chunks>
class WarpgroupProduct {
  static_assert(Columns == 32 || Columns == 64 || Columns == 128);

 public:
  // In units of 16 bytes: the address, the distance between chunks, and that between blocks of columns.
  explicit WarpgroupProduct(const void* filters) : low_(shared_address(filters) % (1 << 18) / 16 | 8 << 16) {}

  void begin() const { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

  __forceinline__ void end(u32 (&d)[Columns / 2]) const {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) asm volatile("" : "+r"(d[i]));  // no read of a sum may move above the wait
  }

  template <bool Accumulate>
  __forceinline__ void step(u32 (&d)[Columns / 2], const u32 (&a)[4], int step) const {
    const u64 b = u64(8 * Chunks) << 32 | (low_ + 16 * step);
    // clang-format off
#define BNNRT_D4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define BNNRT_D16(i) BNNRT_D4(i), BNNRT_D4(i + 4), BNNRT_D4(i + 8), BNNRT_D4(i + 12)
#define BNNRT_R16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define BNNRT_R32 BNNRT_R16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define BNNRT_R64 BNNRT_R32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                            ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define BNNRT_ISSUE(text, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64" text ";" \
                 : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(Accumulate)))
#define BNNRT_WGMMA(types, scales) \
    if constexpr (Columns == 32) \
      BNNRT_ISSUE("n32" types " {" BNNRT_R16 "}, {%16,%17,%18,%19}, %20, %21" scales, BNNRT_D16(0)); \
    else if constexpr (Columns == 64) \
      BNNRT_ISSUE("n64" types " {" BNNRT_R32 "}, {%32,%33,%34,%35}, %36, %37" scales, BNNRT_D16(0), BNNRT_D16(16)); \
    else \
      BNNRT_ISSUE("n128" types " {" BNNRT_R64 "}, {%64,%65,%66,%67}, %68, %69" scales, \
                  BNNRT_D16(0), BNNRT_D16(16), BNNRT_D16(32), BNNRT_D16(48))
    // clang-format on
    if constexpr (kMath == Math::kBits) {
      BNNRT_WGMMA("k256.s32.b1.b1.and.popc", "");
    } else if constexpr (kMath == Math::kHalf) {
      BNNRT_WGMMA("k16.f32.f16.f16", ", 1, 1, 0");
    } else {
      BNNRT_WGMMA("k16.f32.bf16.bf16", ", 1, 1, 0");
    }
  }

 private:
  u32 low_;
};

template <bool Wgmma, Math kMath, int Columns, int Chunks>
using Product = Choose<Wgmma, WarpgroupProduct<kMath, Columns, Chunks>, WarpProduct<kMath, Columns, Chunks>>;

}  // namespace bnnrt
