// The CPU's inner loops. simd/ builds one set of them for each instruction set, and all sets give the same bits.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>

#include "cpu/buffer.h"
#include "cpu/half.h"
#include "cpu/layer.h"

namespace bnnrt {

inline constexpr int kWidestVector = 16;  // floats
inline constexpr int kRowUnit = 12;       // every kernel's group of rows divides this
inline constexpr int kColumnUnit = 128;   // and its panel of columns this

// A tile is a matrix, with a row for each of its pixels and a column for each channel.
template <class T>
struct Rows {
  T* data = nullptr;
  int64_t stride = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int column) const { return {data + column, stride}; }
  operator Rows<const T>() const { return {data, stride}; }
};

struct Columns {
  int first, last;
};

// Consecutive pixels, counted through the whole batch.
struct Pixels {
  int64_t first;
  int count;
};

// What a tile's windows see. Row r is, for each line, the `length` elements at image + origins[r] + lines[line].
template <class T>
struct Windows {
  const T* image;
  const int64_t* origins;  // valid up to a multiple of kRowUnit
  int rows;
  const int64_t* lines;
  int line_count, length;

  int depth() const { return line_count * length; }
};

// What a core hands to the epilogue: floats, or else counts, for which a sum is offsets[row][c] - (count << shift).
struct Sums {
  Rows<const float> floats;
  Rows<const int32_t> counts = {};
  const int32_t* const* offsets = nullptr;
  int shift = 0;
};

// The counts of each pair of planes, which lie `apart`.
struct PlaneCounts {
  int pairs;
  int64_t apart;
  int exponents[4];
  int gain;
  Columns columns;

  // Twice M, as few_bit_cores.cpp names it, is gain * (base - counts) + middle.
  struct Row {
    const int32_t *counts, *bases;
    int middle;
    float inputs;  // P
    const float *zero_points, *offsets;
    float* sums;
  };
};

// Sixty-four values, each -1, 0 or 1.
struct Trits {
  uint64_t nonzero, negative;
};

struct EpilogueTile {
  const Layer& layer;
  int rows;
  Columns columns;
  Rows<const float> table;
  const uint32_t* flips;  // of the sign's bits
  Sums sums;
  Rows<const float> shortcut;
  Rows<float> values;
  Rows<uint32_t> bits;
  Rows<const float> gate = {};
  int gate_rows = 1;  // that share one of its own
};

// Products, pools and the epilogue work in whole vectors and groups of rows, so scratch rows must have room for those.
struct Kernels {
  const char* name;
  int float_panel;  // float filters are [panel][depth][float_panel]

  // Between a tensor and floats in rows. These touch only the port's channels.
  void (*read)(const Port& port, const void* tensor, Pixels pixels, Rows<float> to);
  void (*write)(const Port& port, void* tensor, Pixels pixels, Columns columns, Rows<const float> from);

  // Sums in the windows' order. Each product is rounded before it is added, unless the filters are ±1.
  void (*multiply)(const Windows<float>& windows, const float* filters, bool signs, Columns columns, Rows<float> sums);
  // These two keep the channels apart, so a line is one tap. A mean comes undivided.
  void (*multiply_depthwise)(const Windows<float>& windows, Rows<const float> taps, Rows<float> sums);
  void (*pool)(const Windows<float>& windows, Reduce reduce, Rows<float> pooled);

  // Takes filters as [channel][depth], and returns them as `count` reads them.
  Buffer<uint8_t> (*arrange)(const uint8_t* filters, int channels, int depth);
  // Counts the bits in which each window differs from each filter, for whole words of columns.
  void (*count)(const Windows<uint8_t>& windows, const uint8_t* filters, Columns columns, Rows<int32_t> counts,
                Scratch<uint8_t>& scratch);

  void (*combine)(const PlaneCounts& counts, const PlaneCounts::Row& row);
  // The product of one vector of so many words with each of `count` others.
  void (*dot)(const Trits* one, Rows<const Trits> others, int words, int count, Rows<float> sums);

  void (*exponentiate)(float* values, int count);
  void (*finish)(const EpilogueTile& tile);
};

extern const Kernels kAvx512Kernels, kAvx2Kernels, kPortableKernels;  // on x86-64
extern const Kernels kNeonKernels;                                    // on aarch64

// The fastest set that this CPU runs, or the one that the variable BNNRT_CPU names.
const Kernels& cpu_kernels();

}  // namespace bnnrt
