// F(2, 3) down the height in half precision, on sm_90: four products for two lines, where halo_conv.cuh takes six.
//
// Mapping: see halo_pipeline.cuh. A row is a Winograd tile, which is two output pixels, one above the other. K runs
// over the filter's columns, then slices, then points. A warp transforms the fragments of four lines in its registers,
// and keeps all four points' sums, so neither transform passes through memory.
// Bound: latency, since those sums leave room for only two teams of 64 columns to hide each other's transforms.
#pragma once

#include "mainloop/halo_pipeline.cuh"
#include "mainloop/winograd.cuh"

template <BlockShape Block, WinogradLayer Layer, HaloShape Shape, HaloTile Tile>
class WinogradHalo {
  static_assert(Layer::y.points == 4 && Layer::x.points == 1);

  struct Tiled : Layer {
    static constexpr Window window{{4, 2, 1, Layer::window.y.before, Layer::window.y.after + Layer::height % 2},
                                   Layer::window.x};
    static constexpr int height = ceil_div(Layer::height, 2);
    static constexpr Raster raster{Layer::width, height * Layer::width, height * Layer::width};
    static constexpr bool window_rows = false;
  };
  using Pipeline = HaloPipeline<Block, Tiled, Shape, Tile, 4>;

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) { Pipeline::template run<WinogradHalo>(arguments); }

  static __forceinline__ void multiply(const typename Pipeline::Part& part) {
    constexpr int kSteps = 3 * Shape::slices;
    u32 lines[2][4][4], a[2][2][4];
    const auto gather = [&](int step) BNNRT_INLINE {
#pragma unroll
      for (int line = 0; line < 4; ++line)
        load_matrices(lines[step % 2][line], part.pixels(line, step / Shape::slices, step % Shape::slices));
    };
    gather(0);
    unrolled<2 * kSteps>([&](auto group) BNNRT_INLINE {
      constexpr int kStep = group / 2, kPair = group % 2;
      enter_domain<2 * kPair>(a[kPair][0], lines[kStep % 2]);
      enter_domain<2 * kPair + 1>(a[kPair][1], lines[kStep % 2]);
      part.template multiply<2 * group, 2>(a[kPair], [&]() BNNRT_INLINE {
        if constexpr (kPair == 0 && kStep + 1 < kSteps) gather(kStep + 1);
      });
    });
  }

  static __forceinline__ void finish(const Arguments<1>& arguments, const float* table,
                                     const typename Pipeline::Sums& sums, u32 first_row) {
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
            value = fmaf(weight, __uint_as_float(sum_at(sums[point], group, i / 16, i % 8)), value);
      }
      const int own = 4 * group + threadIdx.x % 4, eight = Pipeline::first_column() / 8 + own;
      if (eight < kEights<Layer>) finish_eight<Layer, Tile::columns>(arguments, table + 8 * own, v, sites, live, eight);
    });
  }

 private:
  // A point is half of one line, plus or minus half of another, so it rounds once.
  template <int Point>
  static __forceinline__ void enter_domain(u32 (&a)[4], const u32 (&lines)[4][4]) {
    constexpr Axis kAxis = Layer::y;
    constexpr int kFirst = Point == 3 ? 1 : 2, kSecond = Point == 2 ? 1 : Point;
    const auto weight = [&](int line) { return kAxis.forward.at[Point][line] > 0 ? 0x38003800 : 0xB800B800; };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 halved = multiply_halves(lines[kFirst][i], weight(kFirst));
      pin(a[i] = multiply_add_halves(lines[kSecond][i], weight(kSecond), halved));
    }
  }
};
