// A stem and the 3x3 max-pool of stride 2 that follows it, without the stem's result ever being stored.
//
// Mapping: a block takes bands of Tile::lines pooled lines, and a warp walks down a strip of seven pooled columns. A
// quad's two rows are the first two pixels of its window in one line, and the third is its neighbour's first, so the
// eighth quad only lends.
// Bound: the stem's loads and products, which overlapping strips and bands partly repeat.
#pragma once

#include "kernels/pointwise.cuh"
#include "kernels/stem_conv.cuh"

template <BlockShape Block, ProductLayer Layer, StagedLayer Staged, PointwiseLayer Pool, StemTile Tile>
class PooledStem {
  using Band = StemBand<Block, Layer, Staged, Tile>;
  using Line = u32[2][Tile::columns / 8];  // halves
  static constexpr Window kPool = Pool::sources[0].window;
  static constexpr u32 kLowest = 0xFC00FC00;
  static_assert(Layer::values.half() && !Layer::bits.present() && !Layer::shortcut.port.present());

 public:
  static __forceinline__ void run(const FusedArguments<2>& arguments) {
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), quad = threadIdx.x % 32 / 4;
    Band::template for_each<2 * Tile::lines, kPool.y.before>(
        {arguments, arguments.layers[0]}, [&](const auto& shared, int image, int top) BNNRT_INLINE {
          const int first = (top + kPool.y.before) / 2, lines = min(Tile::lines, Pool::height - first);
#pragma unroll 1
          for (int strip = warp / 4 * 28; strip < Pool::width; strip += 28 * Tile::teams) {
            const int x = strip + warp % 4 * 7 + quad;
            Line best;
#pragma unroll 1
            for (int line = 0; line <= 2 * lines; ++line) {
              Line own;
              convolve(own, shared, top, line, kPool.x.input(x, 0));
#pragma unroll
              for (int i = 0; i < Tile::columns / 4; ++i) {
                u32& largest = best[i % 2][i / 2];
                largest = line ? larger_halves(largest, own[i % 2][i / 2]) : own[i % 2][i / 2];
              }
              if (line == 0 || line % 2) continue;
              finish(arguments.layers[1], best, {image, first + line / 2 - 1, min(x, Pool::width - 1)},
                     quad < 7 && x < Pool::width);
#pragma unroll
              for (int i = 0; i < Tile::columns / 4; ++i) best[i % 2][i / 2] = own[i % 2][i / 2];
            }
          }
        });
  }

 private:
  // What the stem would store for two neighbouring pixels, or minus infinity outside its result.
  static __forceinline__ void convolve(Line& to, const typename Band::Shared& shared, int top, int line, int x) {
    const bool inside[] = {Layer::values.contains(top + line, x), Layer::values.contains(top + line, x + 1)};
    typename Band::Sums sums = {};
    Band::multiply(sums, shared, {{0, line, inside[0] ? x : 0}, {0, line, inside[1] ? x + 1 : 0}});
#pragma unroll
    for (int group = 0; group < Tile::columns / 32; ++group) {
      EightChannels v[2];
      u32 no_signs[1];
#pragma unroll
      for (int i = 0; i < 16; ++i) v[i / 8][i % 8] = __uint_as_float(sum_at(sums, group, i / 8, i % 8));
      apply_steps<Layer, Tile::columns>(v, no_signs, shared.table[0] + 32 * group + threadIdx.x % 4 * 8,
                                        [](int, EightChannels&) {});
#pragma unroll
      for (int i = 0; i < 16; i += 2)
        to[i / 8][4 * group + i % 8 / 2] = inside[i / 8] ? to_halves(v[i / 8][i % 8], v[i / 8][i % 8 + 1]) : kLowest;
    }
  }

  static __forceinline__ void finish(const Buffers<1>& buffers, const Line& best, Site site, bool live) {
#pragma unroll
    for (int group = 0; group < Tile::columns / 32; ++group) {
      EightChannels v[1];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 first = best[0][4 * group + i], third = __shfl_sync(kWholeWarp, first, (threadIdx.x + 4) % 32);
        const u32 pair = larger_halves(larger_halves(first, best[1][4 * group + i]), third);
        v[0][2 * i] = from_half(pair), v[0][2 * i + 1] = from_half(pair >> 16);
      }
      const int eight = blockIdx.y * Tile::columns / 8 + 4 * group + threadIdx.x % 4;
      if (eight < kEights<Pool>) finish_eight<Pool>(buffers, v, {site}, {live}, eight);
    }
  }
};
