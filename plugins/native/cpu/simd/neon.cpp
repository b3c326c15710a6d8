#ifdef __aarch64__
#include <arm_neon.h>

#include "cpu/simd/target.h"

namespace bnnrt {
namespace {

constexpr int kLanes = 4, kFloatVectors = 4, kWordRows = 2, kBlock = 4;

#include "cpu/simd/vectors.h"

Floats add_exact(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
unsigned at_least(Floats v, Floats threshold) { return vaddvq_u32(vcgeq_f32(v, threshold) & uint32x4_t{1, 2, 4, 8}); }

void transpose_block(Rows<const float> from, Rows<float> to) {
  const float32x4x2_t even = vzipq_f32(load(from[0]), load(from[2])), odd = vzipq_f32(load(from[1]), load(from[3]));
  BNNRT_UNROLL
  for (int half = 0; half < 2; ++half) {
    store(to[2 * half], vzip1q_f32(even.val[half], odd.val[half]));
    store(to[2 * half + 1], vzip2q_f32(even.val[half], odd.val[half]));
  }
}

// Counts within the bytes of each word. A byte gains at most 8 for a word, so it takes 31 before it must be widened.
void count_rows(Rows<const uint8_t> patches, const uint8_t* panel, int words, Rows<int32_t> counts) {
  constexpr int kRun = 31, kVectors = 32 / kLanes;
  for (int first = 0; first < words; first += kRun) {
    uint8x16_t bytes[kWordRows][kVectors] = {};
    const auto each = [&](auto action) {
      BNNRT_UNROLL
      for (int i = 0; i < kWordRows * kVectors; ++i)
        action(bytes[i % kWordRows][i / kWordRows], i % kWordRows, i / kWordRows);
    };
    for (int64_t k = first; k < std::min(words, first + kRun); ++k)
      each([&](uint8x16_t& own, int r, int v) {
        const auto patch = uint8x16_t(vdupq_n_u32(load_as<uint32_t>(patches[r] + 4 * k)));
        own += vcntq_u8(patch ^ vld1q_u8(panel + 128 * k + 16 * v));
      });
    each([&](uint8x16_t own, int r, int v) {
      int32_t* const to = counts[r] + kLanes * v;
      store(to, vpadalq_u16(first ? load_as<uint32x4_t>(to) : uint32x4_t{}, vpaddlq_u8(own)));
    });
  }
}

#include "cpu/simd/curves.h"
#include "cpu/simd/floats.h"
#include "cpu/simd/planes.h"
#include "cpu/simd/ports.h"
#include "cpu/simd/steps.h"
#include "cpu/simd/words.h"

}  // namespace

const Kernels kNeonKernels{"neon", kFloatPanel, read, write,        multiply, multiply_depthwise, pool, arrange,
                           count,  combine,     dot,  exponentiate, finish};

}  // namespace bnnrt
#endif
