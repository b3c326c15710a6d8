// The sign step's pool, where the layer's own kernel cannot do it.
//
// Mapping: a thread finds the highest levels of one word of channels, over the window.
// Bound: the launch, and then memory.
#pragma once

#include "epilogue/channels.cuh"
#include "epilogue/levels.cuh"

BNNRT_CONCEPT(PoolBitsLayer, Its::input, Its::window, Its::bits, Its::columns);

template <BlockShape Block, PoolBitsLayer Layer>
struct PoolBits {
  static __forceinline__ void run(const Arguments<1>& arguments) {
    constexpr Port kBits = Layer::bits;
    release_next_kernel();
    const u32 index = blockIdx.x * Block::threads + threadIdx.x, word = index % kBits.words(),
              pixel = index / kBits.words();
    const u32 line = pixel / kBits.width;
    const int image = line / kBits.height, y = line % kBits.height, x = pixel % kBits.width;
    await_previous_kernel();
    if (image >= arguments.batch) return;

    u32 highest[kBits.planes()] = {};
#pragma unroll 9
    for (int place = 0; place < Layer::window.area(); ++place) {
      const Site from{image, Layer::window.y.input(y, place / Layer::window.x.size),
                      Layer::window.x.input(x, place % Layer::window.x.size)};
      if (!Layer::input.contains(from.y, from.x)) continue;
      const u32* words = reinterpret_cast<const u32*>(arguments.inputs[0] + offset_of<Layer::input>(from, word));
      u32 seen[kBits.planes()];
      for (int plane = 0; plane < kBits.planes(); ++plane) seen[plane] = words[plane * kBits.words()];
      keep_higher<kBits>(highest, seen);
    }
    for (int plane = 0; plane < kBits.planes(); ++plane)
      arguments.bits[i64(pixel) * kBits.depth() + plane * kBits.words() + word] =
          highest[plane] ^ arguments.masks[Layer::columns / 32 + word];
  }
};
