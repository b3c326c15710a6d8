// Layers without weights.
//
// Mapping: a thread pools and concatenates eight channels of one output pixel, and takes them through the epilogue.
// Bound: memory.
#pragma once

#include "epilogue/steps.cuh"

BNNRT_CONCEPT(PointwiseLayer, Its::sources) and EpilogueLayer<Its>;

template <BlockShape Block, PointwiseLayer Layer>
struct Pointwise {
  static constexpr int kInputs = sizeof(Layer::sources) / sizeof(Source), kPixels = Layer::height * Layer::width;
  static constexpr int kPerImage = kEights<Layer> * kPixels;

  static __forceinline__ void run(const Arguments<kInputs>& arguments) {
    release_next_kernel();
    await_previous_kernel();
    item(arguments, blockIdx.x * Block::threads + threadIdx.x);
  }

  static __forceinline__ void item(const Arguments<kInputs>& arguments, u32 index) {
    // Neighbouring threads read neighbouring memory.
    const u32 rest = index % kPerImage;
    const int eight = Layer::sources[0].port.channels_last ? rest % kEights<Layer> : rest / kPixels;
    const int pixel = Layer::sources[0].port.channels_last ? rest / kEights<Layer> : rest % kPixels;
    const Site site{int(index / kPerImage), pixel / Layer::width, pixel % Layer::width};
    if (site.image >= arguments.batch) return;

    EightChannels v[1] = {};
    unrolled<kInputs>([&](auto i)
                          BNNRT_INLINE { read_pooled<Layer::sources[i]>(v[0], arguments.inputs[i], site, 8 * eight); });
    finish_eight<Layer>(arguments, v, {site}, {true}, eight);
  }
};
