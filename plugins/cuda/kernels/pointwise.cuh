// Layers without weights.
//
// Mapping: a thread pools, concatenates and picks eight channels of one output pixel, and takes them through the
// epilogue. Bound: memory.
#pragma once

#include "epilogue/steps.cuh"

BNNRT_CONCEPT(PointwiseLayer, Its::sources, Its::picks, Its::picks_eights) and EpilogueLayer<Its>;

// Sets Count of a pixel's channels, which are counted through all the inputs.
template <PointwiseLayer Layer, int Count, int Inputs>
__forceinline__ void read_sources(EightChannels& v, const Buffers<Inputs>& buffers, Site site, int channel) {
  unrolled<Inputs>([&](auto i)
                       BNNRT_INLINE { read_pooled<Layer::sources[i], Count>(v, buffers.inputs[i], site, channel); });
}

// Sets the eight output channels of a pixel, as far as the layer has them.
template <PointwiseLayer Layer, int Inputs>
__forceinline__ void read_inputs(EightChannels& v, const Buffers<Inputs>& buffers, Site site, int eight) {
  if constexpr (Layer::picks[0] < 0) {
    read_sources<Layer, 8>(v, buffers, site, 8 * eight);
  } else if constexpr (Layer::picks_eights) {
    read_sources<Layer, 8>(v, buffers, site, Layer::picks[8 * eight]);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      EightChannels one = {};
      read_sources<Layer, 1>(one, buffers, site, Layer::picks[8 * eight + i]), v[i] = one[0];
    }
  }
}

template <BlockShape Block, PointwiseLayer Layer>
struct Pointwise {
  static constexpr int kInputs = sizeof(Layer::sources) / sizeof(Source);

  static __forceinline__ void run(const Arguments<kInputs>& arguments) {
    release_next_kernel();
    await_previous_kernel();
    item(arguments, blockIdx.x * Block::threads + threadIdx.x);
  }

  static __forceinline__ void item(const Arguments<kInputs>& arguments, u32 index) {
    const auto [site, eight] = PixelEight<Layer, Layer::sources[0].port.channels_last>(index);
    if (site.image >= arguments.batch) return;

    EightChannels v[1] = {};
    read_inputs<Layer>(v[0], arguments, site, eight);
    finish_eight<Layer>(arguments, v, {site}, {true}, eight);
  }
};
