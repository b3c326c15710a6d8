// The sign step's pool, where the layer's own kernel cannot do it.
//
// Mapping: a thread ORs one word over the window.
// Bound: the launch, and then memory.
#pragma once

#include "epilogue/channels.cuh"

BNNRT_CONCEPT(PoolBitsLayer, Its::input, Its::window, Its::bits, Its::columns);

template <BlockShape Block, PoolBitsLayer Layer>
struct PoolBits {
  static __forceinline__ void run(const Arguments<1>& arguments) {
    constexpr Port kBits = Layer::bits;
    release_next_kernel();
    const u32 index = blockIdx.x * Block::threads + threadIdx.x, word = index % kBits.depth(),
              pixel = index / kBits.depth();
    const int image = pixel / (kBits.height * kBits.width), y = pixel / kBits.width % kBits.height,
              x = pixel % kBits.width;
    await_previous_kernel();
    if (image >= arguments.batch) return;

    u32 any = 0;
#pragma unroll 9
    for (int place = 0; place < Layer::window.area(); ++place) {
      const Site from{image, Layer::window.y.input(y, place / Layer::window.x.size),
                      Layer::window.x.input(x, place % Layer::window.x.size)};
      if (Layer::input.contains(from.y, from.x))
        any |= *reinterpret_cast<const u32*>(arguments.inputs[0] + offset_of<Layer::input>(from, word));
    }
    arguments.bits[index] = any ^ arguments.masks[Layer::columns / 32 + word % kBits.words()];
  }
};
