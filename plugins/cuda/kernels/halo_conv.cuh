// A float convolution in half precision on sm_90, which reads each pixel once for all its taps.
//
// Mapping: see halo_pipeline.cuh. A row is an output pixel. `ldmatrix` gathers a stage's rows from the halo while the
// stage before it multiplies, so none of a product's rows is padding.
// Bound: the tensor cores at 128 columns. At 64 or fewer, shared memory, where a slice's rows then take as long to read
// as its filters.
#pragma once

#include "epilogue/epilogue.cuh"
#include "mainloop/halo_pipeline.cuh"

template <BlockShape Block, ProductLayer Layer, HaloShape Shape, HaloTile Tile>
class HaloConv {
  using Pipeline = HaloPipeline<Block, Layer, Shape, Tile>;

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) { Pipeline::template run<HaloConv>(arguments); }

  __forceinline__ void multiply(const typename Pipeline::Part& part) {
    constexpr int kWide = Layer::window.x.size;
    u32 a[2][Pipeline::kSlices][4];
    unrolled<Pipeline::kStages>([&](auto stage) BNNRT_INLINE {
#pragma unroll
      for (int i = 0; i < Pipeline::kSlices; ++i) {
        const int tap = stage * Shape::stage_taps + i / Shape::slices;
        load_matrices(a[stage % 2][i], part.pixels(tap / kWide, tap % kWide) + i % Shape::slices * 32);
      }
      const auto product = part.filters(stage);
      product.begin();
#pragma unroll
      for (int i = 0; i < Pipeline::kSlices; ++i) product.template multiply<true>(sums_, a[stage % 2][i], i);
      product.commit();
      if constexpr (stage > 0) product.template wait<1>(), part.release(stage - 1);
      if constexpr (stage == Pipeline::kStages - 1) product.finish(sums_), part.release(stage);
    });
  }

  __forceinline__ void finish(const Arguments<1>& arguments, u32 first_row) const {
    constexpr int kWidth = least(64, Tile::columns);
    Site sites[2];
    bool live[2];
    Rows<Layer>::clamped_sites(first_row, arguments.batch, sites, live);
    unrolled<Tile::columns / kWidth>([&](auto i) BNNRT_INLINE {
      const int column = Pipeline::first_column() + kWidth * i;
      Epilogue<Layer, kWidth, Layer::columns> epilogue(arguments, arguments.table + column, column, sites);
      epilogue.prefetch(sites);
      epilogue.finish(reinterpret_cast<const u32(&)[kWidth / 2]>(sums_[kWidth / 2 * i]), {}, sites, live);
    });
  }

 private:
  u32 sums_[Tile::columns / 2] = {};
};
