// A float convolution in half precision on sm_90, which reads each pixel once for all its taps.
//
// Mapping: see halo_pipeline.cuh. A row is an output pixel. `ldmatrix` gathers a few slices' rows from the halo while
// those before them multiply, so none of a product's rows is padding.
// Bound: the tensor cores at 128 columns. At 64 or fewer, shared memory, where a slice's rows then take as long to read
// as its filters.
#pragma once

#include "epilogue/epilogue.cuh"
#include "mainloop/halo_pipeline.cuh"

template <BlockShape Block, ProductLayer Layer, HaloShape Shape, HaloTile Tile>
class HaloConv {
  using Pipeline = HaloPipeline<Block, Layer, Shape, Tile>;
  static constexpr int kWide = Layer::window.x.size, kSlices = Layer::window.area() * Shape::slices;
  static constexpr int kGroup =
      least(kSlices, Tile::teams < 3 || Tile::teams * Tile::columns < 256 ? 4 : 2);  // as registers allow

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) { Pipeline::template run<HaloConv>(arguments); }

  static __forceinline__ void multiply(const typename Pipeline::Part& part) {
    u32 a[3][kGroup][4];
    const auto gather = [&](int group) BNNRT_INLINE {
#pragma unroll
      for (int i = 0; i < kGroup; ++i)
        if (const int slice = group * kGroup + i, tap = slice / Shape::slices; slice < kSlices)
          load_matrices(a[group % 3][i], part.pixels(tap / kWide, tap % kWide, slice % Shape::slices));
    };
    gather(0);
    unrolled<ceil_div(kSlices, kGroup)>([&](auto group) BNNRT_INLINE {
      constexpr int kFirst = group * kGroup;
      part.template multiply<kFirst, least(kGroup, kSlices - kFirst)>(a[group % 3],
                                                                      [&]() BNNRT_INLINE { gather(group + 1); });
    });
  }

  static __forceinline__ void finish(const Arguments<1>& arguments, const float* table,
                                     const typename Pipeline::Sums& sums, u32 first_row) {
    constexpr int kWidth = least(64, Tile::columns);
    Site sites[2];
    bool live[2];
    Rows<Layer>::clamped_sites(first_row, arguments.batch, sites, live);
    unrolled<Tile::columns / kWidth>([&](auto i) BNNRT_INLINE {
      const int column = Pipeline::first_column() + kWidth * i;
      Epilogue<Layer, kWidth, Tile::columns> epilogue(arguments, table + kWidth * i, column, sites);
      epilogue.prefetch(sites);
      epilogue.finish(reinterpret_cast<const u32(&)[kWidth / 2]>(sums[0][kWidth / 2 * i]), {}, sites, live);
    });
  }
};
