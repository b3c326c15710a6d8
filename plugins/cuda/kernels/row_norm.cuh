// LayerNorm or RMSNorm over the channels, with its scale, its shift and the next sign as the epilogue.
//
// Mapping: a warp takes Layer::pixels, which share its loads from the table, and keeps them in registers: a lane has
// every 32nd eight of their channels.
// Bound: its loads, of which the table's are six times those of a pixel of halves.
#pragma once

#include "epilogue/steps.cuh"

BNNRT_CONCEPT(RowNormLayer, Its::input, Its::epsilon_bits, Its::centres, Its::pixels) and EpilogueLayer<Its>;

template <BlockShape Block, RowNormLayer Layer>
class RowNorm {
  static constexpr int kPixels = Layer::pixels, kHeld = ceil_div(kEights<Layer>, 32);
  using Rows = EightChannels[kHeld][kPixels];

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    release_next_kernel();
    const u32 first = (blockIdx.x * (Block::threads / 32) + threadIdx.x / 32) * kPixels;
    Site sites[kPixels];
    bool live[kPixels];
    for (int i = 0; i < kPixels; ++i) {
      sites[i] = site_of_pixel<Layer>(first + i);
      live[i] = sites[i].image < arguments.batch;
      if (i > 0) sites[i].image = min(sites[i].image, arguments.batch - 1);
    }
    await_previous_kernel();
    if (!live[0]) return;

    Rows v = {};
#pragma unroll
    for (int held = 0; held < kHeld; ++held)
      read_pooled<Layer::input>(v[held], arguments.inputs[0], sites, 8 * eight(held));
#pragma unroll
    for (int pixel = 0; pixel < kPixels; ++pixel) normalise(v, pixel);
#pragma unroll
    for (int held = 0; held < kHeld; ++held)
      if (has(held, kEights<Layer>)) finish_eight<Layer>(arguments, v[held], sites, live, eight(held));
  }

 private:
  static int eight(int held) { return 32 * held + threadIdx.x % 32; }
  static bool has(int held, int eights) { return 32 * (held + 1) <= eights || eight(held) < eights; }

  static __forceinline__ void normalise(Rows& v, int pixel) {
    if constexpr (Layer::centres) {
      const float mean = mean_of<false>(v, pixel);
#pragma unroll
      for (int i = 0; i < 8 * kHeld; ++i)
        if (has(i / 8, ceil_div(Layer::channels - i % 8, 8))) v[i / 8][pixel][i % 8] -= mean;
    }
    const float scale = __frsqrt_rn(mean_of<true>(v, pixel) + __uint_as_float(Layer::epsilon_bits));
#pragma unroll
    for (int i = 0; i < 8 * kHeld; ++i) v[i / 8][pixel][i % 8] = __fmul_rn(v[i / 8][pixel][i % 8], scale);
  }

  template <bool Squares>
  static __forceinline__ float mean_of(const Rows& v, int pixel) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8 * kHeld; ++i) {
      const float own = v[i / 8][pixel][i % 8];
      sum = __fmaf_rn(own, Squares ? own : 1, sum);
    }
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    return sum / Layer::channels;
  }
};
