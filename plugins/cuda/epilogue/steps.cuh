// The epilogue's float steps. Each rounds once, as the CPU kernels and the reference do.
#pragma once

#include "epilogue/channels.cuh"

BNNRT_CONCEPT(EpilogueLayer, Its::channels, Its::columns, Its::height, Its::width, Its::steps, Its::shortcut,
              Its::values, Its::bits);

// The table's first row for a step. On the GPU the sign's `below` and `invert` are masks, not rows.
template <class Layer>
constexpr int first_row(int step) {
  int row = 0;
  for (int i = 0; i < step; ++i)
    row += Layer::steps[i] == Step::kSign ? Layer::bits.planes() : Layer::steps[i] != Step::kShortcut;
  return row;
}

template <class Layer>
constexpr int kStepCount = sizeof(Layer::steps) / sizeof(Step) - 1;  // the list ends in kEnd, so it is never empty

template <class Layer>
constexpr int kTableRows = first_row<Layer>(kStepCount<Layer>);

// A block's columns of the table. A __syncthreads() must follow.
template <class Layer, int Rows, int Columns>
__forceinline__ void copy_table(float (&to)[Rows][Columns], const float* from) {
  for (int i = threadIdx.x; i < kTableRows<Layer> * Columns; i += blockDim.x)
    to[i / Columns][i % Columns] = from[i / Columns * Layer::columns + i % Columns];
}

// Shifts eight comparisons into `bits`, the first channel lowest. The table holds the float just below each threshold,
// so v >= threshold is the sign of a difference; NaN gives 0.
__forceinline__ u32 shift_in_signs(u32 bits, const EightChannels& v, const EightChannels& just_below) {
#pragma unroll
  for (int i = 7; i >= 0; --i) bits = __funnelshift_l(__float_as_uint(just_below[i] - v[i]), bits, 1);
  return bits;
}

// Takes the same eight channels of several pixels through the steps. `table` points at them in the first row, and
// `shortcut(pixel, added)` fetches what to add. Each plane of `signs` is shifted up by a byte for each pixel, with the
// first pixel lowest.
template <class Layer, int TableStride, int Pixels, class Shortcut>
__forceinline__ void apply_steps(EightChannels (&v)[Pixels], u32 (&signs)[Layer::bits.planes()], const float* table,
                                 Shortcut shortcut) {
  unrolled<kStepCount<Layer>>([&](auto index) BNNRT_INLINE {
    constexpr Step kStep = Layer::steps[index];
    constexpr int kRow = first_row<Layer>(index);
    EightChannels p;
    if constexpr (kStep == Step::kSign) {
#pragma unroll
      for (int plane = 0; plane < Layer::bits.planes(); ++plane) {
        read_eight(p, table + (kRow + plane) * TableStride);
#pragma unroll
        for (int pixel = Pixels - 1; pixel >= 0; --pixel) signs[plane] = shift_in_signs(signs[plane], v[pixel], p);
      }
    } else {
      if constexpr (kStep != Step::kShortcut) read_eight(p, table + kRow * TableStride);
#pragma unroll
      for (int pixel = 0; pixel < Pixels; ++pixel) {
        if constexpr (kStep == Step::kShortcut) shortcut(pixel, p);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& x = v[pixel][i];
          if constexpr (kStep == Step::kScale)
            x = __fmul_rn(x, p[i]);
          else if constexpr (kStep == Step::kShift || kStep == Step::kShortcut)
            x = __fadd_rn(x, p[i]);
          else if constexpr (kStep == Step::kFloor)
            x = x < p[i] ? p[i] : x;
          else if constexpr (kStep == Step::kCeiling)
            x = x > p[i] ? p[i] : x;
          else if constexpr (kStep == Step::kPrelu)
            x = x < 0 ? __fmul_rn(x, p[i]) : x;
          else
            static_assert(kStep == Step::kSign, "apply_steps does not know this step");
        }
      }
    }
  });
}

// How many eights of channels a pixel has to finish. Bits are written in whole words, so that the unused ones are zero.
template <class Layer>
constexpr int kEights = Layer::bits.present() ? 4 * Layer::bits.words() : ceil_div(Layer::channels, 8);

// The whole epilogue, for a thread that holds eight channels of up to four pixels. It reads at all of them, and stores
// the ones that are `live`.
template <class Layer, int Pixels, int Inputs>
__forceinline__ void finish_eight(const Buffers<Inputs>& buffers, EightChannels (&v)[Pixels],
                                  const Site (&sites)[Pixels], const bool (&live)[Pixels], int eight) {
  EightChannels shortcuts[Pixels] = {};
  if constexpr (Layer::shortcut.port.present())
    read_pooled<Layer::shortcut>(shortcuts, buffers.shortcut, sites, 8 * eight);
  u32 signs[Layer::bits.planes()] = {};
  apply_steps<Layer, Layer::columns>(v, signs, buffers.table + 8 * eight, [&](int pixel, EightChannels& added) {
    for (int i = 0; i < 8; ++i) added[i] = shortcuts[pixel][i];
  });
#pragma unroll
  for (int pixel = 0; pixel < Pixels; ++pixel) {
    if (!live[pixel]) continue;
    if constexpr (Layer::values.present())
      write_eight<Layer::values>(buffers.values, sites[pixel], 8 * eight, v[pixel]);
    if constexpr (Layer::bits.present()) {
      u8* to = reinterpret_cast<u8*>(buffers.bits) + offset_of<Layer::bits>(sites[pixel], 0) + eight;
      for (int plane = 0; plane < Layer::bits.planes(); ++plane)
        to[plane * kEights<Layer>] = signs[plane] >> 8 * pixel ^ reinterpret_cast<const u8*>(buffers.masks)[eight];
    }
  }
}
