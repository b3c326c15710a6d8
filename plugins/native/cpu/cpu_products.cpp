#include "cpu/cpu_products.h"

#include <immintrin.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "error.h"

#define BNNRT_AVX2 __attribute__((target("avx2,popcnt")))
#define BNNRT_AVX512 __attribute__((target("avx512f,avx512vpopcntdq,popcnt")))

namespace bnnrt {
namespace {

// These two take the instruction set of the function that they are inlined into.
template <int Lanes, int Vectors>
[[gnu::always_inline]] inline void multiply(const float* patches, const float* panel, int depth, float* sums,
                                            int stride) {
  typedef float Vector __attribute__((vector_size(4 * Lanes), aligned(4), may_alias));
  for (int column = 0; column < kPanel; column += Lanes * Vectors) {
    Vector sum[kRows][Vectors] = {};
    for (int k = 0; k < depth; ++k)
      for (int row = 0; row < kRows; ++row)
        for (int v = 0; v < Vectors; ++v)
          sum[row][v] += patches[row * depth + k] * reinterpret_cast<const Vector*>(panel + k * kPanel + column)[v];
    for (int row = 0; row < kRows; ++row)
      for (int v = 0; v < Vectors; ++v) reinterpret_cast<Vector*>(sums + row * stride + column)[v] = sum[row][v];
  }
}

[[gnu::always_inline]] inline int count_ones(const uint32_t* words, int count) {
  int ones = 0;
  for (int i = 0; i < count; ++i) ones += __builtin_popcount(words[i]);
  return ones;
}

// Byte-wide counters gain at most 8 for each word, so they take this many words before they must be widened.
constexpr int kByteRun = 31;

namespace portable {

void bits(const uint32_t* patches, const uint32_t* panel, int depth, int32_t* sums, int stride) {
  for (int row = 0; row < kRows; ++row) {
    int32_t* sum = sums + row * stride;
    std::fill_n(sum, kPanel, 0);
    for (int first = 0; first < depth; first += kByteRun) {
      uint32_t bytes[kPanel] = {};
      for (int k = first; k < std::min(depth, first + kByteRun); ++k)
        for (int column = 0; column < kPanel; ++column) {
          uint32_t x = patches[row * depth + k] & panel[k * kPanel + column];
          x -= x >> 1 & 0x55555555;
          x = (x & 0x33333333) + (x >> 2 & 0x33333333);
          bytes[column] += (x + (x >> 4)) & 0x0F0F0F0F;
        }
      for (int column = 0; column < kPanel; ++column) {
        const uint32_t pairs = (bytes[column] & 0x00FF00FF) + (bytes[column] >> 8 & 0x00FF00FF);
        sum[column] += (pairs & 0xFFFF) + (pairs >> 16);
      }
    }
  }
}

void floats(const float* patches, const float* panel, int depth, float* sums, int stride) {
  multiply<4, 2>(patches, panel, depth, sums, stride);
}

int population(const uint32_t* words, int count) { return count_ones(words, count); }

void compare(const float* values, const float* thresholds, int words, uint32_t* bits) {
  std::fill_n(bits, words, 0);
  for (int i = 0; i < 32 * words; i += 4)
    bits[i / 32] |= uint32_t(_mm_movemask_ps(_mm_cmpge_ps(_mm_loadu_ps(values + i), _mm_loadu_ps(thresholds + i))))
                    << i % 32;
}

}  // namespace portable

namespace avx2 {

// Counts by looking each nibble up in a register.
BNNRT_AVX2 void bits(const uint32_t* patches, const uint32_t* panel, int depth, int32_t* sums, int stride) {
  const __m256i counts = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
  const __m256i nibble = _mm256_set1_epi8(15);
  for (int column = 0; column < kPanel; column += 8) {
    __m256i sum[kRows] = {};
    for (int first = 0; first < depth; first += kByteRun) {
      __m256i bytes[kRows] = {};
      for (int k = first; k < std::min(depth, first + kByteRun); ++k) {
        const __m256i filter = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(panel + k * kPanel + column));
        const __m256i low = filter & nibble, high = _mm256_srli_epi32(filter, 4) & nibble;
        for (int row = 0; row < kRows; ++row) {
          const __m256i patch = _mm256_set1_epi32(patches[row * depth + k]);
          bytes[row] = _mm256_add_epi8(bytes[row], _mm256_shuffle_epi8(counts, patch & low));
          bytes[row] = _mm256_add_epi8(bytes[row], _mm256_shuffle_epi8(counts, _mm256_srli_epi32(patch, 4) & high));
        }
      }
      for (int row = 0; row < kRows; ++row)
        sum[row] = _mm256_add_epi32(
            sum[row], _mm256_madd_epi16(_mm256_maddubs_epi16(bytes[row], _mm256_set1_epi8(1)), _mm256_set1_epi16(1)));
    }
    for (int row = 0; row < kRows; ++row)
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(sums + row * stride + column), sum[row]);
  }
}

BNNRT_AVX2 void floats(const float* patches, const float* panel, int depth, float* sums, int stride) {
  multiply<8, 2>(patches, panel, depth, sums, stride);
}

BNNRT_AVX2 int population(const uint32_t* words, int count) { return count_ones(words, count); }

BNNRT_AVX2 void compare(const float* values, const float* thresholds, int words, uint32_t* bits) {
  for (int i = 0; i < 4 * words; ++i)
    reinterpret_cast<uint8_t*>(bits)[i] = _mm256_movemask_ps(
        _mm256_cmp_ps(_mm256_loadu_ps(values + 8 * i), _mm256_loadu_ps(thresholds + 8 * i), _CMP_GE_OQ));
}

}  // namespace avx2

namespace avx512 {

BNNRT_AVX512 void bits(const uint32_t* patches, const uint32_t* panel, int depth, int32_t* sums, int stride) {
  constexpr int kVectors = kPanel / 16;
  __m512i sum[kRows][kVectors] = {};
  for (int k = 0; k < depth; ++k)
    for (int row = 0; row < kRows; ++row)
      for (int v = 0; v < kVectors; ++v) {
        const __m512i both =
            _mm512_set1_epi32(patches[row * depth + k]) & _mm512_loadu_si512(panel + k * kPanel + 16 * v);
        sum[row][v] = _mm512_add_epi32(sum[row][v], _mm512_popcnt_epi32(both));
      }
  for (int row = 0; row < kRows; ++row)
    for (int v = 0; v < kVectors; ++v) _mm512_storeu_si512(sums + row * stride + 16 * v, sum[row][v]);
}

BNNRT_AVX512 void floats(const float* patches, const float* panel, int depth, float* sums, int stride) {
  multiply<16, 4>(patches, panel, depth, sums, stride);
}

BNNRT_AVX512 int population(const uint32_t* words, int count) { return count_ones(words, count); }

BNNRT_AVX512 void compare(const float* values, const float* thresholds, int words, uint32_t* bits) {
  for (int i = 0; i < 2 * words; ++i) {
    const uint16_t mask =
        _mm512_cmp_ps_mask(_mm512_loadu_ps(values + 16 * i), _mm512_loadu_ps(thresholds + 16 * i), _CMP_GE_OQ);
    std::memcpy(reinterpret_cast<char*>(bits) + 2 * i, &mask, sizeof mask);
  }
}

}  // namespace avx512

}  // namespace

const CpuProducts& cpu_products() {
  static const CpuProducts sets[] = {
      {"avx512", true, avx512::bits, avx512::floats, avx512::population, avx512::compare},
      {"avx2", true, avx2::bits, avx2::floats, avx2::population, avx2::compare},
      {"portable", false, portable::bits, portable::floats, portable::population, portable::compare}};
  const bool supported[] = {__builtin_cpu_supports("avx512vpopcntdq") != 0, __builtin_cpu_supports("avx2") != 0, true};
  const char* wanted = std::getenv("BNNRT_CPU");
  for (size_t i = 0; i < std::size(sets); ++i)
    if (supported[i] && (!wanted || !*wanted || std::string_view(wanted) == sets[i].name)) return sets[i];
  fail("BNNRT_CPU=", wanted, " is not one of avx512, avx2 and portable that this CPU runs");
}

}  // namespace bnnrt
