// The asynchronous product of sm_90a: a team's 64 rows from registers, by columns in shared memory, over one slice.
#pragma once

#include "ptx/mma_sync.cuh"

template <Math kMath, int Columns>
struct Wgmma {
  static_assert(Columns == 256 || (Columns % 16 == 0 && Columns >= 32 && Columns <= 144));

  static void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  static void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

  // For all but the last `Pending` commits.
  template <int Pending>
  static void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  }

  static __forceinline__ void finish(u32 (&d)[Columns / 2]) {
    wait<0>();
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) pin(d[i]);  // no read of a sum may move above the wait
  }

  // `b` has three fields of 16 bits, in units of 16 bytes: the address, the distance between the slice's two chunks,
  // and that between blocks of eight columns.
  template <bool Accumulate>
  static __forceinline__ void issue(u32 (&d)[Columns / 2], const u32 (&a)[4], u64 b) {
    // clang-format off
#define BNNRT_D4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define BNNRT_D8(i) BNNRT_D4(i), BNNRT_D4(i + 4)
#define BNNRT_D32(i) BNNRT_D8(i), BNNRT_D8(i + 8), BNNRT_D8(i + 16), BNNRT_D8(i + 24)
#define BNNRT_R16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define BNNRT_R24 BNNRT_R16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define BNNRT_R32 BNNRT_R24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define BNNRT_R40 BNNRT_R32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define BNNRT_R48 BNNRT_R40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define BNNRT_R56 BNNRT_R48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define BNNRT_R64 BNNRT_R56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define BNNRT_R72 BNNRT_R64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define BNNRT_R128 BNNRT_R72 ",%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87" \
                             ",%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103" \
                             ",%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119" \
                             ",%120,%121,%122,%123,%124,%125,%126,%127"
#define BNNRT_ISSUE(text, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" text ";" \
                 : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(Accumulate)))
#define BNNRT_CASE(n, sums, rest, ...) \
    if constexpr (Columns == n && kMath == Math::kBits) \
      BNNRT_ISSUE(#n "k256.s32.b1.b1.and.popc {" BNNRT_R##sums "}, " rest, __VA_ARGS__); \
    else if constexpr (Columns == n && kMath == Math::kHalf) \
      BNNRT_ISSUE(#n "k16.f32.f16.f16 {" BNNRT_R##sums "}, " rest ", 1, 1, 0", __VA_ARGS__); \
    else if constexpr (Columns == n) \
      BNNRT_ISSUE(#n "k16.f32.bf16.bf16 {" BNNRT_R##sums "}, " rest ", 1, 1, 0", __VA_ARGS__)
    BNNRT_CASE(32, 16, "{%16,%17,%18,%19}, %20, %21", BNNRT_D8(0), BNNRT_D8(8));
    BNNRT_CASE(48, 24, "{%24,%25,%26,%27}, %28, %29", BNNRT_D8(0), BNNRT_D8(8), BNNRT_D8(16));
    BNNRT_CASE(64, 32, "{%32,%33,%34,%35}, %36, %37", BNNRT_D32(0));
    BNNRT_CASE(80, 40, "{%40,%41,%42,%43}, %44, %45", BNNRT_D32(0), BNNRT_D8(32));
    BNNRT_CASE(96, 48, "{%48,%49,%50,%51}, %52, %53", BNNRT_D32(0), BNNRT_D8(32), BNNRT_D8(40));
    BNNRT_CASE(112, 56, "{%56,%57,%58,%59}, %60, %61", BNNRT_D32(0), BNNRT_D8(32), BNNRT_D8(40), BNNRT_D8(48));
    BNNRT_CASE(128, 64, "{%64,%65,%66,%67}, %68, %69", BNNRT_D32(0), BNNRT_D32(32));
    BNNRT_CASE(144, 72, "{%72,%73,%74,%75}, %76, %77", BNNRT_D32(0), BNNRT_D32(32), BNNRT_D8(64));
    BNNRT_CASE(256, 128, "{%128,%129,%130,%131}, %132, %133", BNNRT_D32(0), BNNRT_D32(32), BNNRT_D32(64),
               BNNRT_D32(96));
    // clang-format on
  }
};
