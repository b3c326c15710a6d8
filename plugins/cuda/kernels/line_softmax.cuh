// Softmax along each line of attention's scores, where they are stored.
//
// Mapping: a quad takes eight channels of one line, as epilogue/line_softmax.cuh shares it.
// Bound: the load pipe, since it reads the line three times, and neighbouring lanes read 32 pixels apart.
#pragma once

#include "epilogue/line_softmax.cuh"
#include "epilogue/steps.cuh"

BNNRT_CONCEPT(LineSoftmaxLayer, Its::input, Its::reduce) and EpilogueLayer<Its>;

template <BlockShape Block, LineSoftmaxLayer Layer>
struct LineSoftmax {
  using Totals = LineTotals<Layer::reduce>;

  static __forceinline__ void run(const Arguments<1>& arguments) {
    release_next_kernel();
    const u32 quad = blockIdx.x * (Block::threads / 4) + threadIdx.x / 4, line = quad / kEights<Layer>;
    const int eight = quad % kEights<Layer>, image = min(int(line / Layer::height), arguments.batch - 1);
    const bool live = image == line / Layer::height;
    await_previous_kernel();

    const auto each_pixel = [&](auto&& take) BNNRT_INLINE {
      for (int first = threadIdx.x % 4 * 32; first < Layer::width; first += 128)
#pragma unroll 1
        for (int x = first; x < min(first + 32, Layer::width); ++x) {
          const Site site{image, int(line % Layer::height), x};
          EightChannels v[1] = {};
          read_pooled<Layer::input>(v[0], arguments.inputs[0], site, 8 * eight);
          take(v, site);
        }
    };
    Totals totals[8];
    each_pixel([&](auto& v, Site) BNNRT_INLINE {
      for (int i = 0; i < 8; ++i) totals[i].compare(v[0][i]);
    });
    for (Totals& own : totals) own.share_largest();
    if constexpr (Totals::kSums) {
      each_pixel([&](auto& v, Site) BNNRT_INLINE {
        for (int i = 0; i < 8; ++i) totals[i].add(v[0][i]);
      });
      for (Totals& own : totals) own.share_sum();
    }
    each_pixel([&](auto& v, Site site) BNNRT_INLINE {
      for (int i = 0; i < 8; ++i) v[0][i] = totals[i].share_of(v[0][i]);
      finish_eight<Layer>(arguments, v, {site}, {live}, eight);
    });
  }
};
