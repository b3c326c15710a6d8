// Either of attention's products by itself, for heads of any size. Scores are an image with a line for each query, a
// pixel for each key and a channel for each head. Where they need not be stored, attention.cuh does both products.
//
// Mapping: a thread takes eight channels of one output pixel, and counts or adds without the tensor cores.
// Bound: for the scores, memory; for their product with the values, an instruction for each term.
#pragma once

#include "epilogue/steps.cuh"
#include "mainloop/trits.cuh"

BNNRT_CONCEPT(BitProductLayer, Its::left, Its::right, Its::depth, Its::scores) and EpilogueLayer<Its>;

template <BlockShape Block, BitProductLayer Layer>
class BitProduct {
 public:
  static __forceinline__ void run(const Arguments<2>& arguments) {
    release_next_kernel();
    const auto [site, eight] = PixelEight<Layer, !Layer::scores>(blockIdx.x * Block::threads + threadIdx.x);
    await_previous_kernel();
    if (site.image >= arguments.batch) return;

    EightChannels v[1] = {};
    if (8 * eight < Layer::channels) {
      if constexpr (Layer::scores)
        score(v[0], arguments, site, 8 * eight);
      else
        mix(v[0], arguments, site, 8 * eight);
    }
    finish_eight<Layer>(arguments, v, {site}, {true}, eight);
  }

 private:
  static __forceinline__ void score(EightChannels& v, const Arguments<2>& arguments, Site site, int first_head) {
    const Site query{site.image, 0, site.y}, key{site.image, 0, site.x};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int first = min(first_head + i, Layer::channels - 1) * Layer::depth;
      int sum = 0;
      for (int at = 0; at < Layer::depth; at += 32)
        sum += dot(read_trits<Layer::left, Layer::depth>(arguments.inputs[0], query, first + at, Layer::depth - at),
                   read_trits<Layer::right, Layer::depth>(arguments.inputs[1], key, first + at, Layer::depth - at));
      v[i] = sum;
    }
  }

  static __forceinline__ void mix(EightChannels& v, const Arguments<2>& arguments, Site site, int channel) {
#pragma unroll 4
    for (int key = 0; key < Layer::right.width; ++key) {
      const Trits values = read_trits<Layer::right, 8>(arguments.inputs[1], {site.image, 0, key}, channel, 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int head = min(channel + (Layer::depth % 8 ? i : 0), Layer::channels - 1) / Layer::depth;
        const float weight = read_value<Layer::left>(arguments.inputs[0], {site.image, site.x, key}, head);
        v[i] += values.plus >> i & 1 ? weight : values.minus >> i & 1 ? -weight : 0;
      }
    }
  }
};
