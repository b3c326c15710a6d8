// Nothing but matrix products, to measure the rate that a layer's arithmetic floor is reckoned from.
//
// Mapping: every team multiplies the same 64 rows by the same 128 columns, over and over.
// Bound: the tensor cores.
#pragma once

#include "ptx/mma.cuh"

BNNRT_CONCEPT(PeakLoop, Its::math, Its::slices, Its::rounds);

template <BlockShape Block, PeakLoop Loop>
struct Peak {
  static __forceinline__ void run(const Arguments<1>& arguments) {
    __shared__ __align__(128) u32 filters[128 * 2 * Loop::slices * 4];
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 seed = reinterpret_cast<const u32*>(arguments.inputs[0])[index] & 0xBFFFBFFF;  // as halves, below 2
    for (int i = threadIdx.x; i < sizeof filters / 4; i += blockDim.x) filters[i] = seed;
    __syncthreads();

    const Product<Block::unit, Loop::math, 128, 2 * Loop::slices> product(filters);
    u32 a[4] = {seed, seed, seed, seed};
    u32 sums[64] = {};
#pragma unroll 1
    for (int round = 0; round < Loop::rounds; ++round) {
      product.begin();
#pragma unroll
      for (int slice = 0; slice < Loop::slices; ++slice) product.template multiply<true>(sums, a, slice);
      product.commit();
      product.finish(sums);
    }
    u32 all = 0;
#pragma unroll
    for (u32 sum : sums) all ^= sum;
    arguments.bits[index] = all;
  }
};
