// Feeds a block's teams with pixels and filters, on sm_90.
//
// A block owns Tile::columns channels, and takes 64 rows for each of Tile::teams at a time. One more team only loads:
// three of its warps keep a ring of halos full, and the fourth a ring of filters, which stay if they all fit. K runs
// over parts of the channels, each of which is a halo, and within a part over stages of Tile::stage_taps taps.
#pragma once

#include "epilogue/steps.cuh"
#include "mainloop/halo.cuh"
#include "mainloop/ring.cuh"
#include "ptx/mma.cuh"

BNNRT_CONCEPT(HaloTile, Its::columns, Its::teams, Its::stage_taps, Its::filter_slots, Its::halo_slots, Its::stagger);

// Slices take turns at adding to a row's `Points` sums.
template <class Block, class Layer, class Shape, class Tile, int Points = 1>
class HaloPipeline {
  using Pixels = Halo<Layer, Shape>;
  using Product = WarpgroupProduct<Math::kHalf, Tile::columns, 2 * Shape::slices>;
  static constexpr int kParts = ceil_div(Layer::input.channels, 16 * Shape::slices);
  static constexpr int kStages = Layer::window.area() / Tile::stage_taps, kSlices = Tile::stage_taps * Shape::slices;
  static constexpr int kRows = 64 * Tile::teams, kWarps = 4 * Tile::teams, kFillers = 96;
  static constexpr bool kResident = Tile::filter_slots == kParts * kStages;
  static constexpr bool kLends = Tile::teams == 2;  // the loading team's spare registers
  static_assert(Block::unit == Unit::kWarpgroup && Layer::math == Math::kHalf && (kResident || Tile::filter_slots > 2));

  struct Shared {
    typename Pixels::Row zeros;
    typename Pixels::Slot halos[Tile::halo_slots];
    uint4 filters[Tile::filter_slots][Tile::stage_taps][Tile::columns * 2 * Shape::slices];
    float table[most(1, kTableRows<Layer>)][Tile::columns];
    Ring<Tile::filter_slots> filter_ring;
    Ring<Tile::halo_slots> halo_ring;
  };
  static_assert(sizeof(Shared) <= Block::shared_bytes);

 public:
  using Sums = u32[Points][Tile::columns / 2];

  // What a warp has of one part. It issues the part's slices in groups, and at most two groups are under way.
  struct Part {
    u32 pixels(int line, int column, int slice) const { return reader.address(halo, line, column, slice); }

    // `meanwhile` runs once the group is issued. Afterwards, the registers of the group before are free.
    template <int First, int Count, int Group, class Body>
    __forceinline__ void multiply(const u32 (&a)[Group][4], Body meanwhile) const {
#pragma unroll
      for (int stage = ceil_div(First, kSlices); stage < ceil_div(First + Count, kSlices); ++stage)
        if (!kResident || turn < kParts) shared.filter_ring.filled(slot(stage)).wait(round(stage));
      filters(0).begin();
      unrolled<Count, First>([&](auto slice) BNNRT_INLINE {
        constexpr int kTap = slice % kSlices / Shape::slices, kPitch = Shape::slices * Tile::columns / 8;
        filters(slice / kSlices)
            .template multiply<true>(sums[slice % Points], a[slice - First], kTap * kPitch + slice % Shape::slices);
      });
      filters(0).commit();
      meanwhile();
      filters(0).template wait<1>();
      if constexpr (First > 0) release<First - Group, First>();
      if constexpr (First + Count == kStages * kSlices) {
        for (auto& own : sums) filters(0).finish(own);
        release<First, First + Count>();
      }
    }

    Sums& sums;
    Shared& shared;
    const typename Pixels::Reader& reader;
    const typename Pixels::Slot& halo;
    u32 turn;
    int warp;

   private:
    // A ring of whole parts needs no division for each stage.
    static constexpr bool kWhole = Tile::filter_slots % kStages == 0;
    static constexpr u32 kHeld = ceil_div(Tile::filter_slots, kStages);
    u32 slot(int stage) const {
      return kWhole ? turn % kHeld * kStages + stage : (turn * kStages + stage) % Tile::filter_slots;
    }
    u32 round(int stage) const { return kWhole ? turn / kHeld : (turn * kStages + stage) / Tile::filter_slots; }
    Product filters(int stage) const { return Product(shared.filters[slot(stage)]); }

    template <int First, int End>
    __forceinline__ void release() const {
      if (First < Tile::stagger && Tile::stagger <= End && turn == 0 && warp < kWarps - 4) pass_baton(warp / 4);
#pragma unroll
      for (int stage = First / kSlices; stage < End / kSlices; ++stage)
        if (!kResident && threadIdx.x % 32 == 0) shared.filter_ring.emptied(slot(stage)).arrive();
    }
  };

  static int first_column() { return blockIdx.y * Tile::columns; }

  // For every sixteen rows, a warp has the Task `multiply` each part, and then `finish`.
  template <class Task>
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const bool has_filters = warp == kWarps + 3;

    // Nothing can hide the first halo. So all other warps fetch it, and only one stage of filters competes.
    release_next_kernel();
    if (has_filters) {
      shared.filter_ring.initialise(1, kWarps);
      if (lane == 0) load_filters(arguments, shared, 0, 1);
      shared.halo_ring.initialise(kFillers, 32 * kWarps);
      if (lane < 8) shared.zeros.chunks[lane] = {};
    } else {
      await_previous_kernel();
      Pixels(blockIdx.x * kRows).template fill<Block::threads - 32>(shared.halos[0], arguments, 0, threadIdx.x);
    }
    copy_table<Layer>(shared.table, arguments.table + first_column());
    commit_copies(), await_copies<0>();
    __syncthreads();

    const u32 tiles = ceil_div(arguments.batch * Rows<Layer>::kPerImage, kRows);
    if (warp < kWarps) {
      if constexpr (kLends) claim_registers<208>();
      work<Task>(arguments, shared, tiles, warp);
    } else {
      if constexpr (kLends) shed_registers<88>();
      const int rounds = kResident ? 1 : ceil_div(tiles - blockIdx.x, gridDim.x);
      if (!has_filters)
        load_halos(arguments, shared, tiles);
      else if (lane == 0)
        load_filters(arguments, shared, 1, rounds * kParts * kStages);
    }
  }

 private:
  static __forceinline__ void load_filters(const Arguments<1>& arguments, Shared& shared, u32 turn, u32 end) {
    constexpr int kColumnBytes = 32 * Shape::slices, kPieces = Tile::columns == Layer::columns ? 1 : Tile::stage_taps;
#pragma unroll 1
    for (; turn < end; ++turn) {
      auto& slot = shared.filters[shared.filter_ring.await_room(turn)];
      const i64 column = turn % (kParts * kStages) * Tile::stage_taps * Layer::columns + first_column();
      Barrier& filled = shared.filter_ring.filled(turn);
      filled.arrive_expecting(sizeof slot);
      for (int i = 0; i < kPieces; ++i)
        filled.copy(slot[i], arguments.filters + (column + i * Layer::columns) * kColumnBytes, sizeof slot / kPieces);
    }
  }

  static __forceinline__ void load_halos(const Arguments<1>& arguments, Shared& shared, u32 tiles) {
    shared.halo_ring.filled(0).arrive();
#pragma unroll 1
    for (u32 turn = 1, tile; (tile = blockIdx.x + turn / kParts * gridDim.x) < tiles; ++turn) {
      auto& slot = shared.halos[shared.halo_ring.await_room(turn)];
      Pixels(tile * kRows).template fill<kFillers>(slot, arguments, turn % kParts, threadIdx.x % 128);
      if constexpr (Pixels::kCopied) shared.halo_ring.filled(turn).expect_own_copies();
      shared.halo_ring.filled(turn).arrive();
    }
    commit_copies(), await_copies<0>();
  }

  // Each team starts Tile::stagger slices after the one before it, so that their epilogues overlap others' products.
  template <class Task>
  static __forceinline__ void work(const Arguments<1>& arguments, Shared& shared, u32 tiles, int warp) {
    if (Tile::stagger && warp >= 4) await_baton(warp / 4);
#pragma unroll 1
    for (u32 tile = blockIdx.x, turn = 0; tile < tiles; tile += gridDim.x) {
      const u32 first_row = tile * kRows + 16 * warp;
      const typename Pixels::Reader reader(Pixels(tile * kRows), first_row, shared.zeros);
      Sums sums = {};
      if constexpr (Points > 1)  // cleared any later, they would interrupt the first products
        for (int i = 0; i < Points * Tile::columns / 2; ++i) pin(sums[i % Points][i / Points]);
#pragma unroll 1
      for (int part = 0; part < kParts; ++part, ++turn) {
        Task::multiply(Part{sums, shared, reader, shared.halos[shared.halo_ring.await_data(turn)], turn, warp});
        shared.halo_ring.emptied(turn).arrive();  // every lane, for its own reads
      }
      Task::finish(arguments, shared.table[0], sums, first_row);
    }
  }
};
