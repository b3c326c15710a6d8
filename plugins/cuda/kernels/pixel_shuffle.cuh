// Makes several pixels of each, from its channels: one phase after another, or the same for all.
//
// Mapping: a thread takes eight channels of one output pixel through the epilogue. Bound: memory.
#pragma once

#include "kernels/pointwise.cuh"

// Along one axis, each pixel becomes `factor` of them, and then some are cropped from either end.
struct Spread {
  int factor, before, after;
};

BNNRT_CONCEPT(ShuffleLayer, Its::down, Its::along, Its::phase_channels) and PointwiseLayer<Its>;

template <BlockShape Block, ShuffleLayer Layer>
struct PixelShuffle {
  static constexpr int kInputs = sizeof(Layer::sources) / sizeof(Source);
  static constexpr bool kPicks = Layer::picks[0] >= 0, kAtOnce = !kPicks && Layer::phase_channels % 8 == 0;

  static __forceinline__ void run(const Arguments<kInputs>& arguments) {
    release_next_kernel();
    const u32 index = blockIdx.x * Block::threads + threadIdx.x;
    const auto [site, eight] = PixelEight<Layer, Layer::sources[0].port.channels_last>(index);
    const u32 y = site.y + Layer::down.before, x = site.x + Layer::along.before;
    const Site from{site.image, int(y / Layer::down.factor), int(x / Layer::along.factor)};
    const int phase = y % Layer::down.factor * Layer::along.factor + x % Layer::along.factor;
    await_previous_kernel();
    if (site.image >= arguments.batch) return;

    EightChannels v[1] = {};
    if constexpr (kAtOnce) {
      read_sources<Layer, 8>(v[0], arguments, from, phase * Layer::phase_channels + 8 * eight);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int channel = phase * Layer::phase_channels + min(8 * eight + i, Layer::channels - 1);
        EightChannels one = {};
        read_sources<Layer, 1>(one, arguments, from, kPicks ? Layer::picks[channel] : channel), v[0][i] = one[0];
      }
    }
    finish_eight<Layer>(arguments, v, {site}, {true}, eight);
  }
};
