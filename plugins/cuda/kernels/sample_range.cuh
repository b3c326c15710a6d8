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
  static constexpr int kQuads = Layer::input.bytes() / 16, kPerPart = ceil_div(kQuads, kRangeParts);
  static_assert(Layer::input.bytes() % 16 == 0 && Layer::input.encoding == Encoding::kFloat32);

  static __forceinline__ void run(const Arguments<1>& arguments) {
    __shared__ u32 of_warps[Block::threads / 32];
    release_next_kernel();
    await_previous_kernel();
    const uint4* sample = reinterpret_cast<const uint4*>(arguments.inputs[0]) + i64(blockIdx.x / kRangeParts) * kQuads;
    u32 largest = 0;
#pragma unroll 8
    for (int first = 0; first < kPerPart; first += Block::threads) {
      const uint4 quad = sample[min(blockIdx.x % kRangeParts * kPerPart + first + threadIdx.x, kQuads - 1)];
      const u32 words[] = {quad.x, quad.y, quad.z, quad.w};
      for (u32 word : words) largest = max(largest, (word & 0x7FFFFFFF) < 0x7F800000 ? word & 0x7FFFFFFF : 0);
    }
    largest = largest_in_warp(largest);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = largest;
    __syncthreads();
    for (u32 other : of_warps) largest = max(largest, other);
    if (threadIdx.x == 0) reinterpret_cast<u32*>(arguments.transformed)[blockIdx.x] = largest;
  }
};
