#ifdef __x86_64__
#include <emmintrin.h>

#include "cpu/simd/target.h"

namespace bnnrt {
namespace {

constexpr int kLanes = 4, kFloatVectors = 2, kWordRows = 1, kBlock = 4;

#include "cpu/simd/vectors.h"

Floats add_exact(Floats a, Floats b, Floats sum) { return sum + a * b; }
unsigned at_least(Floats v, Floats threshold) { return _mm_movemask_ps(_mm_cmpge_ps(v, threshold)); }

void transpose_block(Rows<const float> from, Rows<float> to) {
  __m128 r[] = {load(from[0]), load(from[1]), load(from[2]), load(from[3])};
  _MM_TRANSPOSE4_PS(r[0], r[1], r[2], r[3]);
  for (int i = 0; i < kBlock; ++i) store(to[i], r[i]);
}

// Counts within the bytes of each word. A byte gains at most 8 for a word, so it takes 31 before it must be widened.
void count_rows(Rows<const uint8_t> patch, const uint8_t* panel, int words, Rows<int32_t> counts) {
  std::fill_n(counts[0], 32, 0);
  for (int first = 0; first < words; first += 31) {
    uint32_t bytes[32] = {};
    for (int64_t k = first; k < std::min(words, first + 31); ++k)
      for (int c = 0; c < 32; ++c) {
        uint32_t x = load_as<uint32_t>(patch[0] + 4 * k) ^ load_as<uint32_t>(panel + 128 * k + 4 * c);
        x -= x >> 1 & 0x55555555;
        x = (x & 0x33333333) + (x >> 2 & 0x33333333);
        bytes[c] += (x + (x >> 4)) & 0x0F0F0F0F;
      }
    for (int c = 0; c < 32; ++c) {
      const uint32_t pairs = (bytes[c] & 0x00FF00FF) + (bytes[c] >> 8 & 0x00FF00FF);
      counts[0][c] += (pairs & 0xFFFF) + (pairs >> 16);
    }
  }
}

#include "cpu/simd/curves.h"
#include "cpu/simd/floats.h"
#include "cpu/simd/planes.h"
#include "cpu/simd/ports.h"
#include "cpu/simd/steps.h"
#include "cpu/simd/words.h"

}  // namespace

const Kernels kPortableKernels{"portable", kFloatPanel, read, write,        multiply, multiply_depthwise, pool, arrange,
                               count,      combine,     dot,  exponentiate, finish};

}  // namespace bnnrt
#endif
