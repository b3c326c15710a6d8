#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/simd/target.h"

namespace bnnrt {
namespace {
BNNRT_BEGIN_TARGET("avx2,fma,avx512f,avx512vpopcntdq")

constexpr int kLanes = 16, kFloatVectors = 4, kWordRows = 4;

#include "cpu/simd/vectors.h"

Floats add_exact(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
unsigned at_least(Floats v, Floats threshold) { return _mm512_cmp_ps_mask(v, threshold, _CMP_GE_OQ); }

template <int Table>
Ints logic(Ints a, Ints b, Ints c) {
  return Ints(_mm512_ternarylogic_epi32(__m512i(a), __m512i(b), __m512i(c), Table));
}

Ints population(Ints words) { return Ints(_mm512_popcnt_epi32(__m512i(words))); }

// A carry-save adder takes two words in five instructions, where counting each would take six. `ones` holds the
// parity of the differing bits so far, so a carry is where it falls from 1 to 0.
void count_rows(Rows<const uint8_t> patches, const uint8_t* panel, int words, Rows<int32_t> counts) {
  constexpr int kParity = 0x96, kFalls = 0x74;  // of (a, b, c): a ^ b ^ c, and a > b or b > c
  const auto patch = [&](int r, int64_t k) { return Ints{} + load_as<int32_t>(patches[r] + 4 * k); };
  const auto filter = [&](int v, int64_t k) { return load_as<Ints>(panel + 128 * k + 64 * v); };
  Ints ones[kWordRows][2], twos[kWordRows][2];
  const auto each = [&](auto action) {
    BNNRT_UNROLL
    for (int i = 0; i < 2 * kWordRows; ++i) action(ones[i / 2][i % 2], twos[i / 2][i % 2], i / 2, i % 2);
  };
  each([&](Ints& one, Ints& two, int r, int v) {
    two = Ints{};
    one = words % 2 ? patch(r, 0) ^ filter(v, 0) : two;
  });
  for (int64_t k = words % 2; k < words; k += 2)
    each([&](Ints& one, Ints& two, int r, int v) {
      const Ints before = one, between = logic<kParity>(patch(r, k), filter(v, k), before);
      one = logic<kParity>(patch(r, k + 1), filter(v, k + 1), between);
      two += population(logic<kFalls>(before, between, one));
    });
  each([&](Ints one, Ints two, int r, int v) { store(counts[r] + kLanes * v, 2 * two + population(one)); });
}

#include "cpu/simd/avx_blocks.h"
#include "cpu/simd/curves.h"
#include "cpu/simd/floats.h"
#include "cpu/simd/planes.h"
#include "cpu/simd/ports.h"
#include "cpu/simd/steps.h"
#include "cpu/simd/words.h"

BNNRT_END_TARGET
}  // namespace

const Kernels kAvx512Kernels{"avx512", kFloatPanel, read, write,        multiply, multiply_depthwise, pool, arrange,
                             count,    combine,     dot,  exponentiate, finish};

}  // namespace bnnrt
#endif
