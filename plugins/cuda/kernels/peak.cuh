// Nothing but matrix products, to measure the rate that a layer's arithmetic floor is reckoned from.
#pragma once

#include "ptx/mma.cuh"

namespace bnnrt {

template <class L, class T>
struct Peak {
  static __forceinline__ void run(const Arguments<1>& arguments) {
    __shared__ __align__(128) u32 filters[128 * 2 * L::steps * 4];
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 seed = reinterpret_cast<const u32*>(arguments.inputs[0])[index] & 0xBFFFBFFF;  // as halves, below 2
    for (int i = threadIdx.x; i < sizeof filters / 4; i += blockDim.x) filters[i] = seed;
    __syncthreads();

    const Product<T::unit, L::math, 128, 2 * L::steps> product(filters);
    u32 a[4] = {seed, seed, seed, seed};
    u32 sums[64] = {};
#pragma unroll 1
    for (int round = 0; round < L::rounds; ++round) {
      product.begin();
#pragma unroll
      for (int step = 0; step < L::steps; ++step) product.template step<true>(sums, a, step);
      product.commit();
      product.finish(sums);
    }
    u32 all = 0;
#pragma unroll
    for (u32 sum : sums) all ^= sum;
    arguments.bits[index] = all;
  }
};

}  // namespace bnnrt
