// LayerNorm or RMSNorm over the channels, with its scale, its shift and the next sign as the epilogue.
//
// Mapping: a warp takes a pixel, and keeps it in registers: a lane has every 32nd eight of its channels. Bound: memory.
#pragma once

#include "epilogue/steps.cuh"

BNNRT_CONCEPT(RowNormLayer, Its::input, Its::epsilon_bits, Its::centres) and EpilogueLayer<Its>;

template <BlockShape Block, RowNormLayer Layer>
class RowNorm {
  static constexpr int kHeld = ceil_div(kEights<Layer>, 32);
  using Row = EightChannels[kHeld][1];

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    release_next_kernel();
    const Site site = site_of_pixel<Layer>(blockIdx.x * (Block::threads / 32) + threadIdx.x / 32);
    await_previous_kernel();
    if (site.image >= arguments.batch) return;

    Row v = {};
#pragma unroll
    for (int held = 0; held < kHeld; ++held)
      read_pooled<Layer::input>(v[held][0], arguments.inputs[0], site, 8 * eight(held));
    if constexpr (Layer::centres) {
      const float mean = mean_of<false>(v);
#pragma unroll
      for (int i = 0; i < 8 * kHeld; ++i)
        if (8 * eight(i / 8) + i % 8 < Layer::channels) v[i / 8][0][i % 8] -= mean;
    }
    const float scale = __frsqrt_rn(mean_of<true>(v) + __uint_as_float(Layer::epsilon_bits));
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      for (float& value : v[held][0]) value = __fmul_rn(value, scale);
      if (eight(held) < kEights<Layer>) finish_eight<Layer>(arguments, v[held], {site}, {true}, eight(held));
    }
  }

 private:
  static int eight(int held) { return 32 * held + threadIdx.x % 32; }

  template <bool Squares>
  static __forceinline__ float mean_of(const Row& v) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8 * kHeld; ++i) sum = __fmaf_rn(v[i / 8][0][i % 8], Squares ? v[i / 8][0][i % 8] : 1, sum);
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    return sum / Layer::channels;
  }
};
