// Softmax over the channels: a warp for each pixel. It works in double precision, as the CPU does, so that both round
// to the same floats whatever their exp and their order of addition.
#pragma once

#include "epilogue/channels.cuh"

namespace bnnrt {

template <class L, class T>
struct Softmax {
  static __forceinline__ void run(const Arguments<1>& arguments) {
    release_next_kernel();
    const u32 pixel = blockIdx.x * (T::threads / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
    const Site site{int(pixel / (L::height * L::width)), int(pixel / L::width % L::height), int(pixel % L::width)};
    await_previous_kernel();
    if (site.image >= arguments.batch) return;
    const auto score = [&](int channel) { return read_value<L::input>(arguments.inputs[0], site, channel); };

    float top = score(0);
    for (int channel = lane; channel < L::channels; channel += 32) top = fmaxf(top, score(channel));
    for (int other = 16; other > 0; other /= 2) top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, other));
    double total = 0;
    for (int channel = lane; channel < L::channels; channel += 32) total += exp(double(score(channel)) - top);
    for (int other = 16; other > 0; other /= 2) total += __shfl_xor_sync(kWholeWarp, total, other);
    const double log_total = log(total);
    for (int channel = lane; channel < L::channels; channel += 32) {
      const double logarithm = double(score(channel)) - top - log_total;
      write_value<L::values>(arguments.values, site, channel, L::logarithm ? logarithm : exp(logarithm));
    }
  }
};

}  // namespace bnnrt
