// The CPU's inner loops, one set for each instruction set. All sets give the same bits.
#pragma once

#include <cstdint>

namespace bnnrt {

// A product takes kRows patches [kRows][depth] and one panel of filters [depth][kPanel], and writes
// sums[row * stride + column].
inline constexpr int kRows = 4, kPanel = 64;

struct CpuProducts {
  const char* name;
  bool has_avx2;
  // Sums pop(patch & filter).
  void (*bits)(const uint32_t* patches, const uint32_t* panel, int depth, int32_t* sums, int stride);
  // Sums patch * filter, in order and without fused multiply-add.
  void (*floats)(const float* patches, const float* panel, int depth, float* sums, int stride);
  // The number of set bits.
  int (*population)(const uint32_t* words, int count);
  // Packs values >= thresholds, 32 to a word.
  void (*compare)(const float* values, const float* thresholds, int words, uint32_t* bits);
};

// The fastest set that this CPU runs, or the one that the variable BNNRT_CPU names.
const CpuProducts& cpu_products();

}  // namespace bnnrt
