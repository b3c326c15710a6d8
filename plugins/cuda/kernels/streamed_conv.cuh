// The kernel for many rows and filters too deep for shared memory.
//
// Mapping: a block takes Tile::teams tiles of 64 pixels, 16 to a warp, by Tile::columns channels. The filters stream
// through a ring, Tile::stage_slices at a time.
// Bound: the L2 cache, since every block reads its filters anew. So blocks are tall, and a pair may share one read.
#pragma once

#include "epilogue/epilogue.cuh"
#include "mainloop/filter_ring.cuh"

BNNRT_CONCEPT(StreamedTile, Its::columns, Its::teams, Its::stage_slices, Its::slots, Its::paired);

template <BlockShape Block, ProductLayer Layer, StreamedTile Tile>
class StreamedConv {
  using A = Operand<Layer>;
  static constexpr int kSlices = Tile::stage_slices, kLoads = A::loads(kSlices),
                       kRegisters = Gather<Layer>::kLoadRegisters;
  static constexpr int kStages = A::kSlices / kSlices, kChunks = 2 * kSlices * Layer::filter_parts;
  static constexpr int kBlocks = Tile::paired ? 2 : 1, kBandRows = 16 / kBlocks;
  static_assert(A::kSlices % kSlices == 0 && kSlices * A::kElements % Layer::vector == 0);

  // The stages of all terms, which may read a plane of the filters again.
  struct Order {
    static constexpr int kCount = A::kTerms * kStages, kStored = Layer::filter_planes * kStages;

    static __forceinline__ Term term(int stage) {
      Term own{};
      unrolled<A::kTerms>([&](auto index) BNNRT_INLINE {
        if (constexpr Term kLater = Layer::terms[index]; stage >= index * kStages) own = kLater;
      });
      return own;
    }
    static __forceinline__ int within(u32 stage) { return A::kTerms > 1 ? stage % kStages : stage; }
    static __forceinline__ int stored(int stage) { return term(stage).filter_plane * kStages + within(stage); }
  };

  using Ring =
      Choose<Block::unit == Unit::kWarpgroup, BulkRing<Tile, Order, kChunks>, ThreadRing<Tile, Order, kChunks>>;
  static_assert(sizeof(Ring) <= Block::shared_bytes);

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), rank = blockIdx.y % kBlocks;

    // Blocks that run together cover a band of rows and a few tiles of columns, which the L2 cache can hold.
    const u32 across = gridDim.y / kBlocks, order = blockIdx.y / kBlocks * gridDim.x + blockIdx.x;
    const u32 band = order / (kBandRows * across), within = order % (kBandRows * across);
    const u32 band_rows = min(kBandRows, gridDim.x - band * kBandRows);
    const u32 row_tile = (band * kBandRows + within % band_rows) * kBlocks + rank;
    const int first_column = within / band_rows * Tile::columns;

    release_next_kernel();
    multiply(arguments, *reinterpret_cast<Ring*>(memory), warp, (row_tile * 4 * Tile::teams + warp) * 16, first_column);
    if constexpr (Tile::paired) sync_cluster();  // the other block may yet arrive at this one's barriers
  }

 private:
  static __forceinline__ void multiply(const Arguments<1>& arguments, Ring& ring, int warp, u32 first_row,
                                       int first_column) {
    const char* filters = arguments.filters + i64(first_column) * A::kChunks * 16;
    ring.start(filters, warp);
    Site sites[2];
    bool live[2];
    Rows<Layer>::clamped_sites(first_row, arguments.batch, sites, live);
    u32 loaded[2][kLoads * kRegisters], sums[Tile::columns / 2] = {};
    int ones[2] = {};
    const auto fetch = [&](int stage) BNNRT_INLINE {
      const char* input = arguments.inputs[0] + Order::term(stage).plane * Gather<Layer>::kPlaneBytes;
      Gather<Layer>::template fetch_from<kLoads>(loaded, input, sites, Order::within(stage) * kLoads);
    };
    await_previous_kernel();
    fetch(0);

#pragma unroll 1
    for (int stage = 0; stage < Order::kCount; ++stage) {
      const Term term = Order::term(stage);
      if (term.shift && Order::within(stage) == 0) shift_up(sums, term), shift_up(ones, term);
      u32 a[kSlices][A::kParts][4];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        A::split(a[slice], loaded, slice);
        if (term.counted) A::count_ones(ones, a[slice]);
      }
      fetch(min(stage + 1, Order::kCount - 1));
      const Product<Block::unit, Layer::math, Tile::columns, kChunks> product(ring.acquire(stage));
      A::template multiply<0, true>(product, sums, a);
      ring.refill(filters, warp, stage);
      product.finish(sums);
      ring.release(stage);
    }

    unrolled<Tile::columns / 64>([&](auto part) BNNRT_INLINE {
      const int column = first_column + 64 * part;
      Epilogue<Layer, 64, Layer::columns> epilogue(arguments, arguments.table + column, column, sites);
      epilogue.prefetch(sites);
      epilogue.finish(reinterpret_cast<const u32(&)[32]>(sums[32 * part]), ones, sites, live);
    });
  }
};
