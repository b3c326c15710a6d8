// The epilogue's float steps. Each rounds once, as the CPU kernels and the reference do.
#pragma once

#include "epilogue/channels.cuh"

namespace bnnrt {

// The table's first row for a step. On the GPU the sign's `below` and `invert` are masks, not rows.
template <class L>
constexpr int first_row(int step) {
  int row = 0;
  for (int i = 0; i < step; ++i) row += L::steps[i] == Step::kSign ? L::bits.planes() : L::steps[i] != Step::kShortcut;
  return row;
}

template <class L>
constexpr int kStepCount = sizeof(L::steps) / sizeof(Step) - 1;  // the list ends in kEnd, so it is never empty

template <class L>
constexpr int kTableRows = first_row<L>(kStepCount<L>);

// A block's columns of the table. A __syncthreads() must follow.
template <class L, int Rows, int Columns>
__forceinline__ void copy_table(float (&to)[Rows][Columns], const float* from) {
  for (int i = threadIdx.x; i < kTableRows<L> * Columns; i += blockDim.x)
    to[i / Columns][i % Columns] = from[i / Columns * L::columns + i % Columns];
}

// Shifts eight comparisons into `bits`, the first channel lowest. The table holds the float just below each threshold,
// so v >= threshold is the sign of a difference; NaN gives 0.
__forceinline__ u32 shift_in_signs(u32 bits, const Octet& v, const Octet& just_below) {
#pragma unroll
  for (int i = 7; i >= 0; --i) bits = __funnelshift_l(__float_as_uint(just_below[i] - v[i]), bits, 1);
  return bits;
}

// Takes the same octet of several pixels through the steps. `table` points at the octet in the first row, and
// `shortcut(pixel, octet)` fetches what to add. Each plane of `signs` is shifted up by a byte for each pixel, with the
// first pixel lowest.
template <class L, int TableStride, int Pixels, class Shortcut>
__forceinline__ void apply_steps(Octet (&v)[Pixels], u32 (&signs)[L::bits.planes()], const float* table,
                                 Shortcut shortcut) {
  unrolled<kStepCount<L>>([&](auto index) BNNRT_INLINE {
    constexpr Step kStep = L::steps[index];
    constexpr int kRow = first_row<L>(index);
    Octet p;
    if constexpr (kStep == Step::kSign) {
#pragma unroll
      for (int plane = 0; plane < L::bits.planes(); ++plane) {
        read_octet(p, table + (kRow + plane) * TableStride);
#pragma unroll
        for (int pixel = Pixels - 1; pixel >= 0; --pixel) signs[plane] = shift_in_signs(signs[plane], v[pixel], p);
      }
    } else {
      if constexpr (kStep != Step::kShortcut) read_octet(p, table + kRow * TableStride);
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

// The octets of a pixel that a layer must finish. Bits are written in whole words, so that the unused ones are zero.
template <class L>
constexpr int kOctets = L::bits.present() ? 4 * L::bits.words() : ceil_div(L::channels, 8);

// The whole epilogue, for a thread that holds an octet of up to four pixels. It reads at all of them, and stores the
// ones that are `live`.
template <class L, int Pixels, int Inputs>
__forceinline__ void finish_octets(const Buffers<Inputs>& buffers, Octet (&v)[Pixels], const Site (&sites)[Pixels],
                                   const bool (&live)[Pixels], int octet) {
  Octet shortcuts[Pixels] = {};
  if constexpr (L::shortcut.port.present()) read_pooled<L::shortcut>(shortcuts, buffers.shortcut, sites, 8 * octet);
  u32 signs[L::bits.planes()] = {};
  apply_steps<L, L::columns>(v, signs, buffers.table + 8 * octet, [&](int pixel, Octet& added) {
    for (int i = 0; i < 8; ++i) added[i] = shortcuts[pixel][i];
  });
#pragma unroll
  for (int pixel = 0; pixel < Pixels; ++pixel) {
    if (!live[pixel]) continue;
    if constexpr (L::values.present()) write_octet<L::values>(buffers.values, sites[pixel], 8 * octet, v[pixel]);
    if constexpr (L::bits.present()) {
      u8* to = reinterpret_cast<u8*>(buffers.bits) + offset_of<L::bits>(sites[pixel], 0) + octet;
      for (int plane = 0; plane < L::bits.planes(); ++plane)
        to[plane * kOctets<L>] = signs[plane] >> 8 * pixel ^ reinterpret_cast<const u8*>(buffers.masks)[octet];
    }
  }
}

}  // namespace bnnrt
