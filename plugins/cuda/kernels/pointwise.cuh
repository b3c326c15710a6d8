// Layers without weights: a thread pools and concatenates one octet, and takes it through the epilogue.
#pragma once

#include "epilogue/steps.cuh"

namespace bnnrt {

template <class L, class T>
struct Pointwise {
  static constexpr int kInputs = sizeof(L::sources) / sizeof(Source), kPixels = L::height * L::width;
  static constexpr int kPerImage = kOctets<L> * kPixels;

  static __forceinline__ void run(const Arguments<kInputs>& arguments) {
    release_next_kernel();
    await_previous_kernel();
    item(arguments, blockIdx.x * T::threads + threadIdx.x);
  }

  static __forceinline__ void item(const Arguments<kInputs>& arguments, u32 index) {
    // Neighbouring threads read neighbouring memory.
    const u32 rest = index % kPerImage;
    const int octet = L::sources[0].port.channels_last ? rest % kOctets<L> : rest / kPixels;
    const int pixel = L::sources[0].port.channels_last ? rest / kOctets<L> : rest % kPixels;
    const Site site{int(index / kPerImage), pixel / L::width, pixel % L::width};
    if (site.image >= arguments.batch) return;

    Octet v[1] = {};
    unrolled<kInputs>([&](auto i)
                          BNNRT_INLINE { read_pooled<L::sources[i]>(v[0], arguments.inputs[i], site, 8 * octet); });
    finish_octets<L>(arguments, v, {site}, {true}, octet);
  }
};

}  // namespace bnnrt
