// F(2, 3) down the height in half precision, on sm_90: four products for two lines, where halo_conv.cuh takes six.
//
// Mapping: see halo_pipeline.cuh. A row is a Winograd tile, which is two output pixels, one above the other. A stage is
// one column of the filter. A warp transforms the fragments of four lines in its registers, and keeps all four points'
// sums, so neither transform passes through memory.
// Bound: shared memory, since those sums leave room for only 64 columns.
#pragma once

#include "mainloop/halo_pipeline.cuh"
#include "mainloop/winograd.cuh"

template <BlockShape Block, WinogradLayer Layer, HaloShape Shape, HaloTile Tile>
class WinogradHalo {
  static_assert(Layer::y.points == 4 && Layer::x.points == 1 && Shape::stage_taps == 4);

  struct Tiled : Layer {
    static constexpr Window window{{4, 2, 1, Layer::window.y.before, Layer::window.y.after + Layer::height % 2},
                                   Layer::window.x};
    static constexpr int height = ceil_div(Layer::height, 2);
    static constexpr bool window_rows = false;
  };
  using Pipeline = HaloPipeline<Block, Tiled, Shape, Tile>;

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) { Pipeline::template run<WinogradHalo>(arguments); }

  __forceinline__ void multiply(const typename Pipeline::Part& part) {
    u32 lines[4][4], a[2][4][4];
    unrolled<3 * Shape::slices>([&](auto step) BNNRT_INLINE {
      constexpr int kStage = step / Shape::slices, kSlice = step % Shape::slices;
#pragma unroll
      for (int line = 0; line < 4; ++line) load_matrices(lines[line], part.pixels(line, kStage) + 32 * kSlice);
      const auto product = part.filters(kStage);
      enter_domain(a[step % 2], lines);
      product.begin();
#pragma unroll
      for (int point = 0; point < 4; ++point)
        product.template multiply<true>(sums_[point], a[step % 2][point], point * Shape::slices + kSlice);
      product.commit();
      product.template wait<1>();
      if constexpr (kStage > 0 && kSlice == 0) part.release(kStage - 1);
      if constexpr (step == 3 * Shape::slices - 1) {
        for (auto& sums : sums_) product.finish(sums);
        part.release(kStage);
      }
    });
  }

  __forceinline__ void finish(const Arguments<1>& arguments, u32 first_row) const {
    constexpr Axis kAxis = Layer::y;
    Site tiles[2], sites[4];
    bool real[2], live[4];
    Rows<Tiled>::clamped_sites(first_row, arguments.batch, tiles, real);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int y = 2 * tiles[i / 2].y + i % 2;
      live[i] = real[i / 2] && (Layer::height % 2 == 0 || y < Layer::height);
      sites[i] = {tiles[i / 2].image, live[i] ? y : 0, tiles[i / 2].x};
    }
    unrolled<Tile::columns / 32>([&](auto group) BNNRT_INLINE {
      EightChannels v[4];
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        float& value = v[i / 8][i % 8] = -0.f;
#pragma unroll
        for (int point = 0; point < 4; ++point)
          if (const float weight = kAxis.backward.at[i / 8 % 2][point])
            value = fmaf(weight, __uint_as_float(sum_at(sums_[point], group, i / 16, i % 8)), value);
      }
      const int eight = Pipeline::first_column() / 8 + 4 * group + threadIdx.x % 4;
      if (eight < kEights<Layer>) finish_eight<Layer>(arguments, v, sites, live, eight);
    });
  }

 private:
  // A point is half of one line, plus or minus half of another, so it rounds once.
  static __forceinline__ void enter_domain(u32 (&a)[4][4], const u32 (&lines)[4][4]) {
    constexpr Axis kAxis = Layer::y;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int point = i / 4, first = point == 3 ? 1 : 2, second = point == 2 ? 1 : point;
      const auto weight = [&](int line) { return kAxis.forward.at[point][line] > 0 ? 0x38003800 : 0xB800B800; };
      const u32 halved = multiply_halves(lines[first][i % 4], weight(first));
      pin(a[point][i % 4] = multiply_add_halves(lines[second][i % 4], weight(second), halved));
    }
  }

  u32 sums_[4][Tile::columns / 2] = {};
};
