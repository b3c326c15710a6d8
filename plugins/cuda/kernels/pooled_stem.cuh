// A stem and the 3x3 max-pool of stride 2 that follows it, without the stem's result ever being stored.
//
// Mapping: a block takes bands of Tile::lines pooled lines, and a warp walks down a strip of seven pooled columns. A
// quad's two rows are the first two pixels of its window in one line, and the third is its neighbour's first, so the
// eighth quad only lends.
// Bound: the tensor cores, and their reads of the filters from shared memory.
//
// Rounding never reverses an order. So where the stem's steps all rise (Staged::rising), the sums are pooled first, and
// only a quarter of them take the steps. A pixel in the pool's padding repeats the nearest one, which is in its window.
#pragma once

#include "kernels/pointwise.cuh"
#include "kernels/stem_conv.cuh"

template <BlockShape Block, ProductLayer Layer, StagedLayer Staged, PointwiseLayer Pool, StemTile Tile>
class PooledStem {
  using Band = StemBand<Block, Layer, Staged, Tile>;
  static constexpr int kGroups = Tile::columns / 32;
  using Line = EightChannels[kGroups];
  static constexpr Window kPool = Pool::sources[0].window;
  static_assert(!Layer::bits.present() && !Layer::shortcut.port.present());

 public:
  static __forceinline__ void run(const FusedArguments<2>& arguments) {
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), quad = threadIdx.x % 32 / 4;
    Band::template for_each<2 * Tile::lines, kPool.y.before>(
        {arguments, arguments.layers[0]}, [&](const Band& band, Site corner) BNNRT_INLINE {
          const int top = corner.y, first = (top + kPool.y.before) / 2, lines = min(Tile::lines, Pool::height - first);
          const int begin = (corner.x + Staged::lead) / 2;
          const int end = same(Staged::strips, 1) ? int(Pool::width) : min(begin + Staged::strip / 2, Pool::width);
#pragma unroll 1
          for (int strip = begin + warp / 4 * 28; strip < end; strip += 28 * Tile::teams) {
            const int x = strip + warp % 4 * 7 + quad;
            const auto column = [&](int place) {
              return max(0, min(kPool.x.input(x, place), Layer::width - 1)) - corner.x;
            };
            typename Band::Walk walk(band, column(0), column(1));
            Line best, own;
            pool_line(best, band, walk, top);
#pragma unroll 1
            for (int line = 0; line < lines; ++line) {
#pragma unroll
              for (int place = 1; place < 3; ++place) {
                pool_line(own, band, walk, top + 2 * line + place);
                for (int i = 0; i < 8 * kGroups; ++i)
                  best[i / 8][i % 8] = larger(best[i / 8][i % 8], own[i / 8][i % 8]);
              }
              finish(arguments.layers[1], band, best, {corner.image, first + line, min(x, end - 1)},
                     quad < 7 && x < end);
              for (int i = 0; i < 8 * kGroups; ++i) best[i / 8][i % 8] = own[i / 8][i % 8];
            }
          }
        });
  }

 private:
  // The largest of the window's three pixels in the walk's next line, which is y.
  static __forceinline__ void pool_line(Line& to, const Band& band, typename Band::Walk& walk, int y) {
    typename Band::Sums sums;
    walk.multiply(sums);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      EightChannels v[2];
      for (int i = 0; i < 16; ++i) v[i / 8][i % 8] = __uint_as_float(sum_at(sums, group, i / 8, i % 8));
      if constexpr (!Staged::rising) take_steps(v, band, group);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        to[group][i] = larger(larger(v[0][i], v[1][i]), __shfl_down_sync(kWholeWarp, v[0][i], 4));
    }
    if (u32(y) >= u32(Layer::height)) {
      end_basic_block(0);  // or this becomes a selection in every line
      for (int i = 0; i < 8 * kGroups; ++i) to[i / 8][i % 8] = __uint_as_float(0xFF800000);
    }
  }

  template <int Pixels>
  static __forceinline__ void take_steps(EightChannels (&v)[Pixels], const Band& band, int group) {
    u32 no_signs[1];
    uint4 unused[Pixels];
    for (int i = 0; i < 8 * Pixels; ++i) v[i / 8][i % 8] = band.unscaled(v[i / 8][i % 8]);
    apply_steps<Layer, Tile::columns>(v, unused, no_signs, band.table() + 32 * group + threadIdx.x % 4 * 8,
                                      [](int, EightChannels&) { return uint4{}; });
  }

  static __forceinline__ void finish(const Buffers<1>& buffers, const Band& band, const Line& best, Site site,
                                     bool live) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      EightChannels v[1];
      for (int i = 0; i < 8; ++i) v[0][i] = best[group][i];
      if constexpr (Staged::rising) take_steps(v, band, group);
      if constexpr (Layer::values.half()) widen(v[0], as_halves(v[0]));
      const int eight = blockIdx.y * Tile::columns / 8 + 4 * group + threadIdx.x % 4;
      if (eight < kEights<Pool>) finish_eight<Pool>(buffers, v, {site}, {live}, eight);
    }
  }
};
