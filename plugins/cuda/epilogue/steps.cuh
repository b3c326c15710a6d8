// The epilogue's float steps. Each rounds once, as the CPU kernels and the reference do.
#pragma once

#include "epilogue/channels.cuh"
#include "epilogue/curves.cuh"
#include "epilogue/levels.cuh"
#include "ptx/halves.cuh"

BNNRT_CONCEPT(EpilogueLayer, Its::channels, Its::columns, Its::height, Its::width, Its::steps, Its::shortcut,
              Its::values, Its::bits, Its::gate);

// The table's first row for a step. On the GPU the sign's `below` and `invert` are masks, not rows.
template <class Layer>
constexpr int first_row(int step) {
  int row = 0;
  for (int i = 0; i < step; ++i)
    row += Layer::steps[i] == Step::kSign     ? Layer::bits.thresholds()
           : Layer::steps[i] == Step::kAffine ? 2
                                              : Layer::steps[i] <= Step::kPrelu;
  return row;
}

template <class Layer>
constexpr bool follows_rounding(int step) {
  for (int i = 0; i < step; ++i)
    if (Layer::steps[i] == Step::kRound) return true;
  return false;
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

// Shifts eight signs into `bits`, the first channel lowest.
__forceinline__ u32 shift_in_top_bits(u32 bits, const EightChannels& v) {
#pragma unroll
  for (int i = 7; i >= 0; --i) bits = __funnelshift_l(__float_as_uint(v[i]), bits, 1);
  return bits;
}

// The same for halves. Each top bit becomes a byte of -1 or 0, which a dot product weighs.
__forceinline__ u32 shift_in_top_bits(u32 bits, uint4 v) {
  const int low = __dp4a(int(top_bits_as_bytes(v.x, v.y)), int(0xF8FCFEFF), int(bits << 8));
  return __dp4a(int(top_bits_as_bytes(v.z, v.w)), int(0x80C0E0F0), low);
}

// The table holds the float just below each threshold, so v >= threshold is the top bit of a difference; NaN gives 0.
template <int Pixels>
__forceinline__ Words<8 * Pixels> reaching(const EightChannels (&v)[Pixels], const EightChannels& just_below) {
  Words<8 * Pixels> differences;
  for (int i = 0; i < 8 * Pixels; ++i) differences.at[i] = __float_as_uint(just_below[i % 8] - v[i / 8][i % 8]);
  return differences;
}

template <int Pixels>
__forceinline__ Words<4 * Pixels> reaching(const uint4 (&v)[Pixels], uint4 just_below) {
  Words<4 * Pixels> differences;
  for (int i = 0; i < 4 * Pixels; ++i)
    differences.at[i] = subtract_halves((&just_below.x)[i % 4], (&v[i / 4].x)[i % 4]);
  return differences;
}

// A byte for each pixel, the first lowest.
template <bool Halves, int Count>
__forceinline__ u32 shift_in_signs(u32 bits, const Words<Count>& differences) {
  const u32* own = differences.at;
#pragma unroll
  for (int i = Count - (Halves ? 4 : 1); i >= 0; i -= Halves ? 4 : 1)
    if constexpr (Halves)
      bits = shift_in_top_bits(bits, uint4{own[i], own[i + 1], own[i + 2], own[i + 3]});
    else
      bits = __funnelshift_l(own[i], bits, 1);
  return bits;
}

template <Step kStep>
__forceinline__ float stepped(float x, float p) {
  if constexpr (kStep == Step::kScale || kStep == Step::kGate)
    return __fmul_rn(x, p);
  else if constexpr (kStep == Step::kShift || kStep == Step::kShortcut)
    return __fadd_rn(x, p);
  else if constexpr (kStep == Step::kFloor)
    return x < p ? p : x;
  else if constexpr (kStep == Step::kCeiling)
    return x > p ? p : x;
  else if constexpr (kStep == Step::kPrelu)
    return x < 0 ? __fmul_rn(x, p) : x;
  else if constexpr (is_curve(kStep))
    return curve<kStep>(x);
  else
    static_assert(kStep == Step::kSign, "apply_steps does not know this step");
}

template <Step kStep>
__forceinline__ u32 stepped(u32 x, u32 p) {
  if constexpr (kStep == Step::kScale)
    return multiply_halves(x, p);
  else if constexpr (kStep == Step::kShift || kStep == Step::kShortcut)
    return add_halves(x, p);
  else if constexpr (kStep == Step::kFloor)
    return select_bits(where_less(x, p), p, x);
  else if constexpr (kStep == Step::kCeiling)
    return select_bits(where_less(p, x), p, x);
  else if constexpr (kStep == Step::kPrelu)
    return select_bits(where_less(x, 0), multiply_halves(x, p), x);
  else
    static_assert(kStep == Step::kSign, "apply_steps does not know this step for halves");
}

// For a kernel that is given no layer with a gate.
struct NoGate {
  void operator()(int, EightChannels&) const { __trap(); }
};

// Takes the same eight channels of several pixels through the steps, and leaves them both in v and as `halves`.
// `table` points at them in the first row. A row that follows kRound holds halves, in the first 16 bytes of each 32.
// `shortcut(pixel, added)` fetches what to add, and returns it as halves too, and `gate(pixel, factors)` likewise. Each
// plane of `signs` is shifted up by a byte for each pixel, with the first pixel lowest. If the sums are `Rounded`
// already, they come in `halves`.
template <class Layer, int TableStride, bool Rounded = false, int Pixels, class Shortcut, class Gate = NoGate>
__forceinline__ void apply_steps(EightChannels (&v)[Pixels], uint4 (&halves)[Pixels],
                                 u32 (&signs)[Layer::bits.planes()], const float* table, Shortcut shortcut,
                                 Gate gate = {}) {
  unrolled<kStepCount<Layer>>([&](auto index) BNNRT_INLINE {
    constexpr Step kStep = Layer::steps[index];
    constexpr bool kHalves = follows_rounding<Layer>(index);
    constexpr int kRow = first_row<Layer>(index);
    EightChannels p = {};
    uint4 p_halves;
    const auto read_row = [&](int row) BNNRT_INLINE {
      if constexpr (kHalves)
        p_halves = *reinterpret_cast<const uint4*>(table + row * TableStride);
      else
        read_eight(p, table + row * TableStride);
    };
    if constexpr (kStep == Step::kSign) {
      count_thresholds<Layer::bits>(
          [&](int threshold) BNNRT_INLINE {
            read_row(kRow + threshold);
            if constexpr (kHalves)
              return reaching(halves, p_halves);
            else
              return reaching(v, p);
          },
          [&](int plane, const auto& own) BNNRT_INLINE { signs[plane] = shift_in_signs<kHalves>(signs[plane], own); });
    } else if constexpr (kStep == Step::kAffine && kHalves) {
      read_row(kRow);
      const uint4 shift = *reinterpret_cast<const uint4*>(table + (kRow + 1) * TableStride);
#pragma unroll
      for (int i = 0; i < 4 * Pixels; ++i) {
        u32& own = (&halves[i / 4].x)[i % 4];
        own = multiply_add_halves(own, (&p_halves.x)[i % 4], (&shift.x)[i % 4]);
      }
    } else if constexpr (kStep == Step::kAffine) {
      EightChannels shift;
      read_row(kRow), read_eight(shift, table + (kRow + 1) * TableStride);
#pragma unroll
      for (int i = 0; i < 8 * Pixels; ++i) v[i / 8][i % 8] = __fmaf_rn(v[i / 8][i % 8], p[i % 8], shift[i % 8]);
    } else if constexpr (kStep == Step::kRound) {
      if constexpr (!Rounded || index > 0)
        for (int pixel = 0; pixel < Pixels; ++pixel) halves[pixel] = as_halves(v[pixel]);
    } else {
      if constexpr (kStep <= Step::kPrelu) read_row(kRow);
#pragma unroll
      for (int pixel = 0; pixel < Pixels; ++pixel) {
        if constexpr (kStep == Step::kShortcut) p_halves = shortcut(pixel, p);
        if constexpr (kStep == Step::kGate) gate(pixel, p);
        u32* own = &halves[pixel].x;
        if constexpr (kHalves)
          for (int i = 0; i < 4; ++i) own[i] = stepped<kStep>(own[i], (&p_halves.x)[i]);
        else
          for (int i = 0; i < 8; ++i) v[pixel][i] = stepped<kStep>(v[pixel][i], p[i]);
      }
    }
  });
#pragma unroll
  for (int pixel = 0; pixel < Pixels; ++pixel)
    if constexpr (follows_rounding<Layer>(kStepCount<Layer>))
      widen(v[pixel], halves[pixel]);
    else
      halves[pixel] = as_halves(v[pixel]);
}

// How many eights of channels a pixel has to finish. Bits are written in whole words, so that the unused ones are zero.
template <class Layer>
constexpr int kEights = Layer::bits.present() ? 4 * Layer::bits.words() : ceil_div(Layer::channels, 8);

// A thread's, in a kernel that gives each eight channels of one pixel. Neighbours take what lies side by side.
template <class Layer, bool ChannelsLast>
struct PixelEight {
  __forceinline__ explicit PixelEight(u32 index)
      : site(site_of_pixel<Layer>(ChannelsLast ? index / kEights<Layer> : index)),
        eight(ChannelsLast ? index % kEights<Layer> : u32(site.image) % kEights<Layer>) {
    if constexpr (!ChannelsLast) site.image = u32(site.image) / kEights<Layer>;
  }

  Site site;
  int eight;
};

// The whole epilogue, for a thread that holds eight channels of up to four pixels. It reads at all of them, and stores
// the ones that are `live`.
template <class Layer, int TableStride, int Pixels, int Inputs>
__forceinline__ void finish_eight(const Buffers<Inputs>& buffers, const float* table, EightChannels (&v)[Pixels],
                                  const Site (&sites)[Pixels], const bool (&live)[Pixels], int eight) {
  EightChannels shortcuts[Pixels] = {};
  if constexpr (Layer::shortcut.port.present())
    read_pooled<Layer::shortcut>(shortcuts, buffers.shortcut, sites, 8 * eight);
  u32 signs[Layer::bits.planes()] = {};
  uint4 halves[Pixels];
  const auto shortcut = [&](int pixel, EightChannels& added) {
    for (int i = 0; i < 8; ++i) added[i] = shortcuts[pixel][i];
    return as_halves(added);
  };
  apply_steps<Layer, TableStride>(v, halves, signs, table, shortcut, [&](int pixel, auto& factors) BNNRT_INLINE {
    read_gate<Layer::gate>(factors, buffers.gate, sites[pixel], 8 * eight);
  });
#pragma unroll
  for (int pixel = 0; pixel < Pixels; ++pixel) {
    if (!live[pixel]) continue;
    if constexpr (Layer::values.present())
      write_eight<Layer::values>(buffers.values, sites[pixel], 8 * eight, v[pixel], halves[pixel]);
    if constexpr (Layer::bits.present()) {
      u8* to = reinterpret_cast<u8*>(buffers.bits) + offset_of<Layer::bits>(sites[pixel], 0) + eight;
      for (int plane = 0; plane < Layer::bits.planes(); ++plane)
        to[plane * kEights<Layer>] = signs[plane] >> 8 * pixel ^ reinterpret_cast<const u8*>(buffers.masks)[eight];
    }
  }
}

// With the table in global memory.
template <class Layer, int Pixels, int Inputs>
__forceinline__ void finish_eight(const Buffers<Inputs>& buffers, EightChannels (&v)[Pixels],
                                  const Site (&sites)[Pixels], const bool (&live)[Pixels], int eight) {
  finish_eight<Layer, Layer::columns>(buffers, buffers.table + 8 * eight, v, sites, live, eight);
}
