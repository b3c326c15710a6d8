// A uint8 image back from the halves that a host has widened it to.
//
// Mapping: the batch is one run of pixels, and a thread takes eight of them.
// Bound: memory.
#pragma once

#include "layer.cuh"
#include "ptx/halves.cuh"

BNNRT_CONCEPT(WidenedImage, Its::elements);

template <BlockShape Block, WidenedImage Image>
struct NarrowPixels {
  static __forceinline__ void run(const Arguments<1>& arguments) {
    release_next_kernel();
    await_previous_kernel();
    const i64 first = 8 * (i64(blockIdx.x) * Block::threads + threadIdx.x),
              end = i64(arguments.batch) * Image::elements;
    const u16* halves = reinterpret_cast<const u16*>(arguments.inputs[0]);
    if (first + 8 <= end) {
      const uint4 v = *reinterpret_cast<const uint4*>(halves + first);
      *reinterpret_cast<uint2*>(arguments.values + first) = {four_bytes(v.x, v.y), four_bytes(v.z, v.w)};
    } else {
      for (i64 i = first; i < end; ++i) arguments.values[i] = four_bytes(halves[i], 0);
    }
  }

  // Added to 1024, a pixel is the low byte of the significand.
  static u32 four_bytes(u32 a, u32 b) {
    return __byte_perm(add_halves(a, 0x64006400), add_halves(b, 0x64006400), 0x6420);
  }
};
