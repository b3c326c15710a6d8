// The largest finite magnitude in each sample, from which a first layer in `exact` scales it into a half's range.
//
// Mapping: a block takes one of a sample's kRangeParts parts, and writes the bits of its largest magnitude.
// Bound: memory.
#pragma once

#include "layer.cuh"

BNNRT_CONCEPT(RangeLayer, Its::input);

constexpr int kRangeParts = 32;

template <BlockShape Block, RangeLayer Layer>
struct SampleRange {
  static_assert(Layer::input.encoding == Encoding::kFloat32);

  static __forceinline__ void run(const Arguments<1>& arguments) {
    __shared__ u32 of_warps[Block::threads / 32];
    release_next_kernel();
    await_previous_kernel();
    u32 largest = Layer::input.bytes() % 16 == 0 ? largest_of<4>(arguments) : largest_of<1>(arguments);
    largest = largest_in_warp(largest);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = largest;
    __syncthreads();
    for (u32 other : of_warps) largest = max(largest, other);
    if (threadIdx.x == 0) reinterpret_cast<u32*>(arguments.transformed)[blockIdx.x] = largest;
  }

  // Of this thread's share.
  template <int Vector>
  static __forceinline__ u32 largest_of(const Arguments<1>& arguments) {
    struct alignas(4 * Vector) Words {
      u32 at[Vector];
    };
    const int count = Layer::input.bytes() / sizeof(Words), per_part = ceil_div(count, kRangeParts);
    const Words* sample = reinterpret_cast<const Words*>(arguments.inputs[0]) + i64(blockIdx.x / kRangeParts) * count;
    u32 largest = 0;
#pragma unroll 8
    for (int first = 0; first < per_part; first += Block::threads) {
      const Words words = sample[min(blockIdx.x % kRangeParts * per_part + first + threadIdx.x, count - 1)];
      for (u32 word : words.at) largest = max(largest, (word & 0x7FFFFFFF) < 0x7F800000 ? word & 0x7FFFFFFF : 0);
    }
    return largest;
  }
};
