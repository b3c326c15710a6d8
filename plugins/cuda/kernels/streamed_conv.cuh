// The kernel for many rows and filters too deep for shared memory: a block takes T::teams tiles of 64 pixels by
// T::columns channels, and the filters stream through a ring, T::stage_steps at a time.
#pragma once

#include "epilogue/epilogue.cuh"
#include "mainloop/filter_ring.cuh"

namespace bnnrt {

template <class L, class T>
class StreamedConv {
  using A = Operand<L>;
  static constexpr int kSteps = T::stage_steps, kLoads = A::loads(kSteps), kRegisters = Gather<L>::kLoadRegisters;
  static constexpr int kStages = A::kSteps / kSteps, kChunks = 2 * kSteps * L::filter_parts;
  static constexpr int kBlocks = T::paired ? 2 : 1, kBandRows = 16 / kBlocks;
  static_assert(A::kSteps % kSteps == 0 && kSteps * A::kElements % L::vector == 0);

  using Ring = Choose<T::unit == Unit::kWarpgroup, BulkRing<T, kStages, kChunks>, ThreadRing<T, kStages, kChunks>>;
  static_assert(sizeof(Ring) <= T::shared_bytes);

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), rank = blockIdx.y % kBlocks;

    // Blocks that run together cover a band of rows and a few tiles of columns, which the L2 cache can hold.
    const u32 across = gridDim.y / kBlocks, order = blockIdx.y / kBlocks * gridDim.x + blockIdx.x;
    const u32 band = order / (kBandRows * across), within = order % (kBandRows * across);
    const u32 band_rows = min(kBandRows, gridDim.x - band * kBandRows);
    const u32 row_tile = (band * kBandRows + within % band_rows) * kBlocks + rank;
    const int first_column = within / band_rows * T::columns;

    release_next_kernel();
    multiply(arguments, *reinterpret_cast<Ring*>(memory), warp, (row_tile * 4 * T::teams + warp) * 16, first_column);
    if constexpr (T::paired) sync_cluster();  // the other block may yet arrive at this one's barriers
  }

 private:
  static __forceinline__ void multiply(const Arguments<1>& arguments, Ring& ring, int warp, u32 first_row,
                                       int first_column) {
    const char* filters = arguments.filters + i64(first_column) * A::kChunks * 16;
    ring.start(filters, warp);
    Site sites[2];
    bool live[2];
    Rows<L>::clamped_sites(first_row, arguments.batch, sites, live);
    u32 loaded[2][kLoads * kRegisters], sums[T::columns / 2] = {};
    int ones[2] = {};
    await_previous_kernel();
    Gather<L>::template fetch_from<kLoads>(loaded, arguments.inputs[0], sites, 0);

#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      u32 a[kSteps][A::kParts][4];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) A::split(a[step], loaded, step, ones);
      Gather<L>::template fetch_from<kLoads>(loaded, arguments.inputs[0], sites, min(stage + 1, kStages - 1) * kLoads);
      const Product<T::unit, L::math, T::columns, kChunks> product(ring.acquire(stage));
      A::template multiply<0, true>(product, sums, a);
      ring.refill(filters, warp, stage);
      product.finish(sums);
      ring.release(stage);
    }

    unrolled<T::columns / 64>([&](auto part) BNNRT_INLINE {
      const int column = first_column + 64 * part;
      Epilogue<L, 64, L::columns> epilogue(arguments, arguments.table + column, column, sites);
      epilogue.prefetch(sites);
      epilogue.finish(reinterpret_cast<const u32(&)[32]>(sums[32 * part]), ones, sites, live);
    });
  }
};

}  // namespace bnnrt
