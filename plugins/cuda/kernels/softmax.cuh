// Softmax over the channels. It works in double precision, as the CPU does, so that both round to the same floats
// whatever their exp and their order of addition.
//
// Mapping: a warp takes a pixel, and a lane every 32nd channel.
// Bound: exp in double precision.
#pragma once

#include "epilogue/steps.cuh"

BNNRT_CONCEPT(SoftmaxLayer, Its::input, Its::logarithm) and EpilogueLayer<Its>;

template <BlockShape Block, SoftmaxLayer Layer>
struct Softmax {
  static __forceinline__ void run(const Arguments<1>& arguments) {
    release_next_kernel();
    const Site site = site_of_pixel<Layer>(blockIdx.x * (Block::threads / 32) + threadIdx.x / 32);
    const u32 lane = threadIdx.x % 32;
    await_previous_kernel();
    if (site.image >= arguments.batch) return;
    const auto score = [&](int channel) { return read_value<Layer::input>(arguments.inputs[0], site, channel); };

    float top = score(0);
    for (int channel = lane; channel < Layer::channels; channel += 32) top = fmaxf(top, score(channel));
    for (int other = 16; other > 0; other /= 2) top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, other));
    double total = 0;
    for (int channel = lane; channel < Layer::channels; channel += 32) total += exp(double(score(channel)) - top);
    for (int other = 16; other > 0; other /= 2) total += __shfl_xor_sync(kWholeWarp, total, other);
    const double log_total = log(total);
    for (int channel = lane; channel < Layer::channels; channel += 32) {
      const double logarithm = double(score(channel)) - top - log_total;
      write_value<Layer::values>(arguments.values, site, channel, Layer::logarithm ? logarithm : exp(logarithm));
    }
  }
};
