// The mean or the maximum of a whole image that is too large for one thread, as before a gate.
//
// Mapping: a block takes Layer::eights eights of channels of one sample, and its threads share the pixels, a strip at a
// time. A strip of sixteen is summed by halving, as a product's epilogue can, which then leaves only the strips to
// read. Bound: memory.
#pragma once

#include "kernels/pointwise.cuh"

BNNRT_CONCEPT(PoolImageLayer, Its::reduce, Its::eights, Its::strip, Its::strips, Its::divisor) and PointwiseLayer<Its>;

template <BlockShape Block, PoolImageLayer Layer>
class PoolImage {
  static constexpr Port kImage = Layer::sources[0].port;
  static constexpr int kInputs = sizeof(Layer::sources) / sizeof(Source);
  static constexpr int kShares = Block::threads / Layer::eights, kBlocks = ceil_div(kEights<Layer>, Layer::eights);
  static constexpr int kAtOnce = Layer::strip > 1          ? 1
                                 : is_fixed(Layer::strips) ? least(7, ceil_div(Layer::strips, kShares))
                                                           : 7;
  static constexpr bool kLargest = Layer::reduce == Reduce::kMax;

 public:
  static __forceinline__ void run(const Arguments<kInputs>& arguments) {
    __shared__ EightChannels of_warps[Block::threads / 32][Layer::eights];
    const int image = blockIdx.x / kBlocks, own = threadIdx.x % Layer::eights;
    const int eight = blockIdx.x % kBlocks * Layer::eights + own;
    release_next_kernel();
    await_previous_kernel();

    EightChannels v[1];
    for (float& value : v[0]) value = kLargest ? __uint_as_float(0xFF800000) : 0;
#pragma unroll 1
    for (int first = threadIdx.x / Layer::eights; first < Layer::strips; first += kAtOnce * kShares) {
      EightChannels seen[kAtOnce * Layer::strip] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce * Layer::strip; ++i) {
        const u32 pixel = Layer::strip > 1 ? first * Layer::strip + i : min(first + i * kShares, Layer::strips - 1);
        read_inputs<Layer>(seen[i], arguments, {image, int(pixel / kImage.width), int(pixel % kImage.width)},
                           min(eight, kEights<Layer> - 1));
      }
#pragma unroll
      for (int i = Layer::strip - 1; i > 0; --i) combine(seen[i - (i >= 8 ? 8 : i >= 4 ? 4 : i >= 2 ? 2 : 1)], seen[i]);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (first + i * kShares < Layer::strips) combine(v[0], seen[i]);
    }
#pragma unroll
    for (int distance = Layer::eights; distance < 32; distance *= 2) {
      EightChannels other;
      for (int i = 0; i < 8; ++i) other[i] = __shfl_xor_sync(kWholeWarp, v[0][i], distance);
      combine(v[0], other);
    }
    if (threadIdx.x % 32 < Layer::eights)
      for (int i = 0; i < 8; ++i) of_warps[threadIdx.x / 32][own][i] = v[0][i];
    __syncthreads();
    if (threadIdx.x >= Layer::eights || eight >= kEights<Layer>) return;

    for (int warp = 1; warp < Block::threads / 32; ++warp) combine(v[0], of_warps[warp][own]);
    if constexpr (!kLargest)
      for (float& value : v[0]) value /= Layer::divisor;
    finish_eight<Layer>(arguments, v, {Site{image, 0, 0}}, {true}, eight);
  }

 private:
  static __forceinline__ void combine(EightChannels& to, const EightChannels& more) {
    for (int i = 0; i < 8; ++i) to[i] = kLargest ? larger(to[i], more[i]) : to[i] + more[i];
  }
};
