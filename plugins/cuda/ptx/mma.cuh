// Matrix products: a team of warps multiplies rows held in registers by filters held in shared memory.
//
// One slice covers 32 bytes of K, whether those are 256 bits or 16 halves. All the instructions lay their operands out
// alike, which is why one kernel serves them. With g = lane / 4 and t = lane % 4, a warp has 16 rows, and a lane holds
//   a[2 * chunk + half]          word t of the slice's 16-byte chunk, in row g + 8 * half
//   d[4 * block + 2 * half + e]  column 8 * block + 2 * t + e of that row.
// Filters lie as [block of 8 columns][chunk][column][16 bytes].
#pragma once

#include "ptx/mma_sync.cuh"

// Each warp reads the filters for itself.
template <Unit kUnit, Math kMath, int Columns, int Chunks>
class WarpProduct {
 public:
  explicit WarpProduct(const void* filters)
      : row_(shared_address(filters) + threadIdx.x % 32 / 16 * Chunks * 128 + threadIdx.x % 16 * 16) {}

  void begin() const {}
  void commit() const {}
  template <int Pending>
  void wait() const {}
  void finish(u32 (&)[Columns / 2]) const {}

  template <bool Accumulate>
  __forceinline__ void multiply(u32 (&d)[Columns / 2], const u32 (&a)[4], int slice) const {
#pragma unroll
    for (int block = 0; block < Columns / 8; block += 2) {
      u32 b[4];
      load_matrices(b, row_ + (block * Chunks + 2 * slice) * 128);
      if constexpr (!Accumulate)
        for (int i = 0; i < 8; ++i) d[4 * block + i] = 0;
      mma_sync<kUnit, kMath>(d + 4 * block, a, b[0], b[1]);
      mma_sync<kUnit, kMath>(d + 4 * block + 4, a, b[2], b[3]);
    }
  }

 private:
  u32 row_;
};

// sm_90a: four warps share one asynchronous instruction, which reads the filters once for all of them.
template <Math kMath, int Columns, int Chunks>
class WarpgroupProduct {
  static_assert(Columns == 32 || Columns == 64 || Columns == 128 || Columns == 256);

 public:
  // In units of 16 bytes: the address, the distance between chunks, and that between blocks of columns.
  explicit WarpgroupProduct(const void* filters) : low_(shared_address(filters) % (1 << 18) / 16 | 8 << 16) {}

  void begin() const { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  void commit() const { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

  // For all but the last `Pending` commits.
  template <int Pending>
  void wait() const {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  }

  __forceinline__ void finish(u32 (&d)[Columns / 2]) const {
    wait<0>();
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) pin(d[i]);  // no read of a sum may move above the wait
  }

  template <bool Accumulate>
  __forceinline__ void multiply(u32 (&d)[Columns / 2], const u32 (&a)[4], int slice) const {
    const u64 b = u64(8 * Chunks) << 32 | (low_ + 16 * slice);
    // clang-format off
#define BNNRT_D4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define BNNRT_D16(i) BNNRT_D4(i), BNNRT_D4(i + 4), BNNRT_D4(i + 8), BNNRT_D4(i + 12)
#define BNNRT_D64(i) BNNRT_D16(i), BNNRT_D16(i + 16), BNNRT_D16(i + 32), BNNRT_D16(i + 48)
#define BNNRT_R16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define BNNRT_R32 BNNRT_R16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define BNNRT_R64 BNNRT_R32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                            ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define BNNRT_R128 BNNRT_R64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
                             ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
                             ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
                             ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define BNNRT_ISSUE(text, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64" text ";" \
                 : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(Accumulate)))
#define BNNRT_WGMMA(types, scales) \
    if constexpr (Columns == 32) \
      BNNRT_ISSUE("n32" types " {" BNNRT_R16 "}, {%16,%17,%18,%19}, %20, %21" scales, BNNRT_D16(0)); \
    else if constexpr (Columns == 64) \
      BNNRT_ISSUE("n64" types " {" BNNRT_R32 "}, {%32,%33,%34,%35}, %36, %37" scales, BNNRT_D16(0), BNNRT_D16(16)); \
    else if constexpr (Columns == 128) \
      BNNRT_ISSUE("n128" types " {" BNNRT_R64 "}, {%64,%65,%66,%67}, %68, %69" scales, BNNRT_D64(0)); \
    else \
      BNNRT_ISSUE("n256" types " {" BNNRT_R128 "}, {%128,%129,%130,%131}, %132, %133" scales, \
                  BNNRT_D64(0), BNNRT_D64(64))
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

template <Unit kUnit, Math kMath, int Columns, int Chunks>
using Product = Choose<kUnit == Unit::kWarpgroup, WarpgroupProduct<kMath, Columns, Chunks>,
                       WarpProduct<kUnit, kMath, Columns, Chunks>>;
