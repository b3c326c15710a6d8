// A float convolution in half precision on sm_90, which reads each pixel once for all its taps.
//
// Mapping: a block owns Tile::columns channels, and takes Tile::teams tiles of 64 pixels at a time. One more team only
// loads: three of its warps keep a ring of halos full (halo.cuh), and the fourth a ring of filters, which stay if they
// all fit. K runs over parts of the channels, then taps, then slices. `ldmatrix` gathers a stage's rows while the stage
// before it multiplies, so no row of a product is padding.
// Bound: the tensor cores at 128 columns. At 64 or fewer, shared memory, where a slice's rows then take as long to read
// as its filters.
#pragma once

#include "epilogue/epilogue.cuh"
#include "mainloop/halo.cuh"
#include "mainloop/ring.cuh"

BNNRT_CONCEPT(HaloTile, Its::columns, Its::teams, Its::halo_slots, Its::filter_slots, Its::paired, Its::stagger, Its::blocks_per_sm, Its::probe);

template <BlockShape Block, ProductLayer Layer, HaloShape Shape, HaloTile Tile>
class HaloConv {
  using Pixels = Halo<Layer, Shape>;
  static constexpr int kParts = ceil_div(Layer::input.channels, 16 * Shape::slices);
  static constexpr int kStages = Layer::window.area() / Shape::stage_taps, kSlices = Shape::stage_taps * Shape::slices;
  static constexpr int kRows = 64 * Tile::teams, kWarps = 4 * Tile::teams, kFillers = 96;
  static constexpr int kBlocks = Tile::paired ? 2 : 1;
  static constexpr bool kResident = Tile::filter_slots == kParts * kStages;
  static_assert(Block::unit == Unit::kWarpgroup && Layer::math == Math::kHalf && Tile::filter_slots >= least(2, kStages));

  struct Shared {
    typename Pixels::Zeros zeros;
    uint4 filters[Tile::filter_slots][Tile::columns * 2 * kSlices];
    float table[most(1, kTableRows<Layer>)][Tile::columns];
    typename Pixels::Slot halos[Tile::halo_slots];
    Ring<Tile::filter_slots> filter_ring;
    Ring<Tile::halo_slots> halo_ring;
    Barrier table_filled;
  };
  static_assert(sizeof(Shared) <= Block::shared_bytes);

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);

    release_next_kernel();
    shared.filter_ring.initialise(1, kWarps * kBlocks);
    shared.halo_ring.initialise(kFillers, kWarps);
    if (threadIdx.x == 32) shared.table_filled.initialise(1);
    if (threadIdx.x < sizeof shared.zeros / 16) shared.zeros.chunks[threadIdx.x] = {};
    if constexpr (Tile::paired)
      sync_cluster();
    else
      __syncthreads();

    if (warp < kWarps)
      multiply(arguments, shared, warp);
    else if (warp > kWarps)
      load_halos(arguments, shared);
    else if (threadIdx.x % 32 == 0)
      load_constants(arguments, shared);
    if constexpr (Tile::paired) __syncwarp(), sync_cluster();  // the other block may yet arrive at this one's barriers
  }

 private:
  static int first_column() { return blockIdx.y / kBlocks * Tile::columns; }

  // The blocks of a pair take equally many tiles, even if the last is past the batch.
  template <class Body>
  static __forceinline__ void for_each_tile(const Arguments<1>& arguments, Body body) {
    const u32 rows = arguments.batch * Rows<Layer>::kPerImage;
#pragma unroll 1
    for (u32 row = blockIdx.x * kBlocks * kRows; row < rows; row += gridDim.x * kBlocks * kRows)
      body(row + blockIdx.y % kBlocks * kRows);
  }

  static __forceinline__ void load_constants(const Arguments<1>& arguments, Shared& shared) {
    constexpr int kBytes = sizeof shared.filters[0], kColumnBytes = 32 * kSlices;
    shared.table_filled.arrive_expecting(kTableRows<Layer> * sizeof shared.table[0]);
    for (int row = 0; row < kTableRows<Layer>; ++row)
      shared.table_filled.copy(shared.table[row], arguments.table + row * Layer::columns + first_column(),
                               sizeof shared.table[0]);
    u32 turn = 0;
    for_each_tile(arguments, [&](u32) BNNRT_INLINE {
      if (kResident && turn > 0) return;
      const char* from = arguments.filters + first_column() * kColumnBytes;
#pragma unroll 1
      for (int stage = 0; stage < kParts * kStages; ++stage, ++turn, from += Layer::columns * kColumnBytes) {
        uint4* slot = shared.filters[shared.filter_ring.await_room(turn)];
        Barrier& filled = shared.filter_ring.filled(turn);
        if (Tile::probe & 1) { filled.arrive(); continue; }
        filled.arrive_expecting(kBytes);
        if constexpr (Tile::paired)
          filled.copy_to_pair(slot + blockIdx.y % 2 * kBytes / 32, from + blockIdx.y % 2 * kBytes / 2, kBytes / 2);
        else
          filled.copy(slot, from, kBytes);
      }
    });
  }

  static __forceinline__ void load_halos(const Arguments<1>& arguments, Shared& shared) {
    u32 turn = 0;
    await_previous_kernel();
    for_each_tile(arguments, [&](u32 first_row) BNNRT_INLINE {
      const Pixels halo(first_row);
#pragma unroll 1
      for (int part = 0; part < kParts; ++part, ++turn) {
        auto& slot = shared.halos[shared.halo_ring.await_room(turn)];
        if (Tile::probe & 2) { shared.halo_ring.filled(turn).arrive(); continue; }
        halo.template fill<kFillers>(slot, shared.halo_ring.filled(turn), arguments, part, threadIdx.x % 128 - 32);
      }
    });
  }

  static __forceinline__ void multiply(const Arguments<1>& arguments, Shared& shared, int warp) {
    u32 turn = 0;
    await_previous_kernel();
    if (Tile::stagger && warp >= 4) await_baton(warp / 4);
    for_each_tile(arguments, [&](u32 first_row) BNNRT_INLINE {
      const typename Pixels::Reader reader(Pixels(first_row), first_row + 16 * warp, shared.zeros);
      u32 sums[Tile::columns / 2] = {};
#pragma unroll 1
      for (int part = 0; part < kParts; ++part, ++turn)
        multiply_part(sums, shared, reader, turn, kResident ? part * kStages : turn * kStages, warp);
      if (Tile::probe & 4 && arguments.batch < 100000) return;
      finish(arguments, shared, sums, first_row + 16 * warp);
    });
  }

  static __forceinline__ void multiply_part(u32 (&sums)[Tile::columns / 2], Shared& shared,
                                            const typename Pixels::Reader& reader, u32 turn, u32 filter_turn, int warp) {
    const auto& halo = shared.halos[shared.halo_ring.await_data(turn)];
    u32 a[2][kSlices][4];
    unrolled<kStages>([&](auto stage) BNNRT_INLINE {
#pragma unroll
      for (int tap = 0; tap < Shape::stage_taps; ++tap)
        reader.fetch(a[stage % 2] + tap * Shape::slices, halo, stage * Shape::stage_taps + tap);
      const WarpgroupProduct<Math::kHalf, Tile::columns, 2 * kSlices> product(
          shared.filters[shared.filter_ring.await_data(filter_turn + stage)]);
      product.begin();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) product.template multiply<true>(sums, a[stage % 2][slice], slice);
      product.commit();
      if constexpr (stage + 1 == Tile::stagger)
        if (turn == 0 && warp < kWarps - 4) pass_baton(warp / 4);
      if constexpr (stage > 0) product.template wait<1>(), release_filters(shared, filter_turn + stage - 1);
      if constexpr (stage == kStages - 1) product.finish(sums), release_filters(shared, filter_turn + stage);
    });
    if (threadIdx.x % 32 == 0) shared.halo_ring.emptied(turn).arrive();
  }

  static __forceinline__ void release_filters(Shared& shared, u32 turn) {
    if (kResident || threadIdx.x % 32 >= kBlocks) return;
    if constexpr (Tile::paired)
      shared.filter_ring.emptied(turn).arrive_in(threadIdx.x % 32);
    else
      shared.filter_ring.emptied(turn).arrive();
  }

  static __forceinline__ void finish(const Arguments<1>& arguments, const Shared& shared,
                                     const u32 (&sums)[Tile::columns / 2], u32 first_row) {
    constexpr int kWidth = least(64, Tile::columns);
    Site sites[2];
    bool live[2];
    Rows<Layer>::clamped_sites(first_row, arguments.batch, sites, live);
    if constexpr (kTableRows<Layer> > 0) shared.table_filled.wait(0);
    unrolled<Tile::columns / kWidth>([&](auto i) BNNRT_INLINE {
      Epilogue<Layer, kWidth, Tile::columns> epilogue(arguments, shared.table[0] + kWidth * i,
                                                      first_column() + kWidth * i, sites);
      epilogue.prefetch(sites);
      epilogue.finish(reinterpret_cast<const u32(&)[kWidth / 2]>(sums[kWidth / 2 * i]), {}, sites, live);
    });
  }
};
