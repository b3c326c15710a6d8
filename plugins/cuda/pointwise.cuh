// Layers without weights: a thread pools and concatenates one octet, and takes it through the epilogue.
#pragma once

#include "steps.cuh"

namespace bnnrt {

template <class L, class T>
struct Pointwise {
  static constexpr int kInputs = sizeof(L::sources) / sizeof(Source), kPixels = L::height * L::width;
  // Bits are written in whole words, so that the unused ones are zero.
  static constexpr int kOctets = L::bits.present() ? 4 * L::bits.words() : ceil_div(L::channels, 8);

  static __forceinline__ void run(const Arguments<kInputs>& arguments) {
    release_next_kernel();
    const u32 index = blockIdx.x * T::threads + threadIdx.x, rest = index % (kOctets * kPixels);
    // Neighbouring threads read neighbouring memory.
    const int octet = L::sources[0].port.channels_last ? rest % kOctets : rest / kPixels;
    const int pixel = L::sources[0].port.channels_last ? rest / kOctets : rest % kPixels;
    const Site site{int(index / (kOctets * kPixels)), pixel / L::width, pixel % L::width};
    await_previous_kernel();
    if (site.image >= arguments.batch) return;

    Octet v[1] = {};
    unrolled<kInputs>([&](auto i)
                          BNNRT_INLINE { read_pooled<L::sources[i]>(v[0], arguments.inputs[i], site, 8 * octet); });
    u32 signs[L::bits.planes()] = {};
    apply_steps<L, L::columns>(v, signs, arguments.table + 8 * octet, [&](int, Octet& added) {
      for (float& x : added) x = 0;
      if constexpr (L::shortcut.port.present()) read_pooled<L::shortcut>(added, arguments.shortcut, site, 8 * octet);
    });
    if constexpr (L::values.present()) write_octet<L::values>(arguments.values, site, 8 * octet, v[0]);
    if constexpr (L::bits.present()) {
      u8* to = reinterpret_cast<u8*>(arguments.bits) + offset_of<L::bits>(site, 0) + octet;
      for (int plane = 0; plane < L::bits.planes(); ++plane)
        to[plane * kOctets] = signs[plane] ^ reinterpret_cast<const u8*>(arguments.masks)[octet];
    }
  }
};

}  // namespace bnnrt
