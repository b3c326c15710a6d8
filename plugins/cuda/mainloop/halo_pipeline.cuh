// Feeds Tile::teams teams with pixels and filters, on sm_90.
//
// A block owns Tile::columns channels, and takes 64 rows for each team at a time. One more team only loads: three of
// its warps keep a ring of halos full, and the fourth a ring of filters, which stay if they all fit. K runs over parts
// of the channels, each of which is a halo, and within a part over stages of Shape::stage_taps taps.
#pragma once

#include "epilogue/steps.cuh"
#include "mainloop/halo.cuh"
#include "mainloop/ring.cuh"
#include "ptx/mma.cuh"

BNNRT_CONCEPT(HaloTile, Its::columns, Its::teams, Its::halo_slots, Its::filter_slots, Its::paired, Its::stagger,
              Its::blocks_per_sm, Its::probe);

template <class Block, class Layer, class Shape, class Tile>
class HaloPipeline {
  using Pixels = Halo<Layer, Shape>;
  static constexpr int kParts = ceil_div(Layer::input.channels, 16 * Shape::slices);
  static constexpr int kRows = 64 * Tile::teams, kWarps = 4 * Tile::teams, kFillers = 96;
  static constexpr int kBlocks = Tile::paired ? 2 : 1;
  static constexpr bool kLends = Tile::teams == 2 && Block::blocks_per_sm == 1;

 public:
  static constexpr int kStages = Layer::window.area() / Shape::stage_taps, kSlices = Shape::stage_taps * Shape::slices;
  using Product = WarpgroupProduct<Math::kHalf, Tile::columns, 2 * kSlices>;

 private:
  static constexpr bool kResident = Tile::filter_slots == kParts * kStages;
  static_assert(Block::unit == Unit::kWarpgroup && Layer::math == Math::kHalf && (kResident || Tile::filter_slots > 1));

  struct Shared {
    typename Pixels::Zeros zeros;
    uint4 filters[Tile::filter_slots][Tile::columns * 2 * kSlices];
    typename Pixels::Slot halos[Tile::halo_slots];
    Ring<Tile::filter_slots> filter_ring;
    Ring<Tile::halo_slots> halo_ring;
  };
  static_assert(sizeof(Shared) <= Block::shared_bytes);

 public:
  // What a warp has of one part. It releases each stage once that stage's products are done.
  struct Part {
    u32 pixels(int line, int column) const { return reader.address(halo, line, column); }
    Product filters(int stage) const { return Product(shared.filters[shared.filter_ring.await_data(turn + stage)]); }

    __forceinline__ void release(int stage) const {
      if (stage + 1 == Tile::stagger && passes) pass_baton(threadIdx.x / 128);
      if (kResident || threadIdx.x % 32 >= kBlocks) return;
      if constexpr (Tile::paired)
        shared.filter_ring.emptied(turn + stage).arrive_in(threadIdx.x % 32);
      else
        shared.filter_ring.emptied(turn + stage).arrive();
    }

    Shared& shared;
    const typename Pixels::Reader& reader;
    const typename Pixels::Slot& halo;
    u32 turn;  // of its first stage
    bool passes;
  };

  static int first_column() { return blockIdx.y / kBlocks * Tile::columns; }

  // For every sixteen rows, a warp makes a Task, has it `multiply` each part, and then `finish`.
  template <class Task>
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);

    release_next_kernel();
    shared.filter_ring.initialise(1, kWarps * kBlocks);
    shared.halo_ring.initialise(kFillers, kWarps);
    if (threadIdx.x < sizeof shared.zeros / 16) shared.zeros.chunks[threadIdx.x] = {};
    if constexpr (Tile::paired)
      sync_cluster();
    else
      __syncthreads();

    if (warp < kWarps) {
      if constexpr (kLends) claim_registers<208>();
      work<Task>(arguments, shared, warp);
    } else {
      if constexpr (kLends) shed_registers<88>();
      if (warp > kWarps)
        load_halos(arguments, shared);
      else if (threadIdx.x % 32 == 0)
        load_filters(arguments, shared);
    }
    if constexpr (Tile::paired) __syncwarp(), sync_cluster();  // the other block may yet arrive at this one's barriers
  }

 private:
  // The blocks of a pair take equally many tiles, even if the last is past the batch.
  template <class Body>
  static __forceinline__ void for_each_tile(const Arguments<1>& arguments, Body body) {
    const u32 rows = arguments.batch * Rows<Layer>::kPerImage;
#pragma unroll 1
    for (u32 row = blockIdx.x * kBlocks * kRows; row < rows; row += gridDim.x * kBlocks * kRows)
      body(row + blockIdx.y % kBlocks * kRows);
  }

  static __forceinline__ void load_filters(const Arguments<1>& arguments, Shared& shared) {
    constexpr int kBytes = sizeof shared.filters[0], kColumnBytes = 32 * kSlices;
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

  template <class Task>
  static __forceinline__ void work(const Arguments<1>& arguments, Shared& shared, int warp) {
    if (warp < kTableRows<Layer>)
      prefetch_to_l1(arguments.table + warp * Layer::columns + first_column() + threadIdx.x * 8 % Tile::columns);
    u32 turn = 0;
    await_previous_kernel();
    if (Tile::stagger && warp >= 4) await_baton(warp / 4);
    for_each_tile(arguments, [&](u32 first_row) BNNRT_INLINE {
      const typename Pixels::Reader reader(Pixels(first_row), first_row + 16 * warp, shared.zeros);
      Task task{};
#pragma unroll 1
      for (int part = 0; part < kParts; ++part, ++turn) {
        const auto& halo = shared.halos[shared.halo_ring.await_data(turn)];
        task.multiply(Part{shared, reader, halo, (kResident ? part : turn) * kStages, turn == 0 && warp < kWarps - 4});
        if (threadIdx.x % 32 == 0) shared.halo_ring.emptied(turn).arrive();
      }
      if (Tile::probe & 4 && arguments.batch < 100000) return;
      task.finish(arguments, first_row + 16 * warp);
    });
  }
};
