// The sign step's pool, where the layer's own kernel cannot do it: a thread ORs one word over the window.
#pragma once

#include "epilogue/channels.cuh"

namespace bnnrt {

template <class L, class T>
struct PoolBits {
  static __forceinline__ void run(const Arguments<1>& arguments) {
    constexpr Port kBits = L::bits;
    release_next_kernel();
    const u32 index = blockIdx.x * T::threads + threadIdx.x, word = index % kBits.depth(),
              pixel = index / kBits.depth();
    const int image = pixel / (kBits.height * kBits.width), y = pixel / kBits.width % kBits.height,
              x = pixel % kBits.width;
    await_previous_kernel();
    if (image >= arguments.batch) return;

    u32 any = 0;
#pragma unroll 9
    for (int tap = 0; tap < L::window.taps(); ++tap) {
      const Site from{image, L::window.y.input(y, tap / L::window.x.size),
                      L::window.x.input(x, tap % L::window.x.size)};
      if (L::input.contains(from.y, from.x))
        any |= *reinterpret_cast<const u32*>(arguments.inputs[0] + offset_of<L::input>(from, word));
    }
    arguments.bits[index] = any ^ arguments.masks[L::columns / 32 + word % kBits.words()];
  }
};

}  // namespace bnnrt
