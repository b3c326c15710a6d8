// The main kernel, for binary and float-input layers alike: an implicit matrix product whose filters stay in shared
// memory.
//
// Mapping: a block owns Tile::columns output channels. Each of its Tile::teams, four warps, takes tiles of 64 pixels by
// itself, 16 to a warp. A lane holds two pixels, and eight channels in every 32.
// Bound: the tensor cores where K is deep, the epilogue's instructions where it is shallow, and memory where a float
// image goes in or out.
//
// While one team is in its epilogue or waits for a load, the others keep the tensor cores busy. K goes in stages of
// Tile::stage_slices, a term after another, and each stage's loads are issued a stage ahead, across tiles too. Teams
// that start together stay together, and so leave the tensor cores idle together; with Tile::stagger, each starts as
// the one before it first finishes.
#pragma once

#include "epilogue/epilogue.cuh"
#include "mainloop/loader.cuh"
#include "mainloop/tile_scheduler.cuh"

BNNRT_CONCEPT(ResidentTile, Its::columns, Its::teams, Its::stage_slices, Its::waves, Its::blocks_per_sm, Its::overlap,
              Its::lookahead, Its::slots, Its::stagger);

template <BlockShape Block, ProductLayer Layer, ResidentTile Tile>
class ResidentConv {
  using A = Operand<Layer>;
  using Loader = Choose<(Tile::slots > 0), StagedLoader<Layer, Tile>, DirectLoader<Layer, Tile>>;
  static constexpr Size kImageStride = Layer::raster.image_stride;
  static constexpr int kStages = ceil_div(A::kSlices, Tile::stage_slices), kStageLoads = A::loads(Tile::stage_slices);
  static_assert(kStages == 1 || Tile::stage_slices * A::kElements % Layer::vector == 0,
                "a stage is a whole number of loads");
  // With one stage, ptxas gives the next tile's loads the very registers that the products are still reading.
  static_assert(kStages > 1 || !Tile::overlap);
  // A shallow layer of one or two planes loads them once, for all its terms.
  static constexpr int kPlanes = Layer::input.depth() / Layer::input.term_depth();
  static constexpr bool kHolds = kStages == 1 && kPlanes <= 2;
  static constexpr int kPlaneRegisters = kStageLoads * Gather<Layer>::kLoadRegisters, kHeld = kHolds ? kPlanes : 1;

  struct Shared {
    uint4 filters[Tile::columns * A::kChunks];
    alignas(16) float table[most(1, kTableRows<Layer>)][Tile::columns];
    typename Loader::Ring rings[Tile::teams];
    BlockCopy copy;
  };
  static_assert(sizeof(Shared) <= Block::shared_bytes);

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int first_column = blockIdx.y * Tile::columns;
    const u32 warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), team = warp / 4, teams = Tile::teams * gridDim.x;

    release_next_kernel();
    shared.copy.start(shared.filters, arguments.filters + blockIdx.y * sizeof shared.filters, sizeof shared.filters);
    if (threadIdx.x % 128 == 32) shared.rings[team].initialise();
    if constexpr (!Layer::integer_sign || kTableRows<Layer> > 1)
      copy_table<Layer>(shared.table, arguments.table + first_column);
    __syncthreads();

    const TileScheduler<Layer> scheduler(arguments.batch, Tile::waves * teams);
    u32 turn = 0;
    for (u32 index = team * gridDim.x + blockIdx.x;; index += teams) {
      const auto run = scheduler.run(index);
      if (run.tiles == 0) break;
      const u32 first_row = run.first_row + warp % 4 * 16;
      Site sites[2] = {Rows<Layer>::site(first_row, 0), Rows<Layer>::site(first_row, 1)};
      Loader loader(arguments, shared.rings[team], turn, run.first_row, sites, run.tiles);
      walk(arguments, shared, first_column, loader, sites, run.tiles, Tile::stagger && index < teams ? int(team) : -1);
    }
    shared.copy.wait();  // a block with no work must still outlive its copy
  }

 private:
  static __forceinline__ void walk(const Arguments<1>& arguments, const Shared& shared, int first_column,
                                   Loader& loader, Site (&sites)[2], int tiles, int starting_team) {
    const Gather<Layer> gather(sites);
    Epilogue<Layer, Tile::columns, Tile::columns> epilogue(arguments, shared.table[0], first_column, sites);
    const Product<Block::unit, Layer::math, Tile::columns, A::kChunks> product(shared.filters);

    // With one stage, a register is padding in every tile or in none, so its zero lasts.
    u32 loaded[2][kHeld * kPlaneRegisters] = {};
    constexpr bool kClear = kStages > 1;
    typename Loader::Address inputs[2];
    const auto fetch = [&](auto step) BNNRT_INLINE {
      constexpr int kPlane = kHolds ? 0 : Layer::terms[step / kStages].plane;
      gather.template fetch<step % kStages * kStageLoads, kStageLoads, kClear, kPlane, kHeld>(loaded, inputs);
    };
    await_previous_kernel();
    loader.start(inputs);
    fetch(Index<0>{});
    shared.copy.wait();
    if (starting_team > 0) await_baton(starting_team);

    int images[2] = {sites[0].image, sites[1].image};
    u32 sums[Tile::columns / 2] = {};
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      bool live[2];
      for (int half = 0; half < 2; ++half) {
        live[half] = same(kImageStride, 1) || images[half] < arguments.batch;
        sites[half].image = live[half] ? images[half] : arguments.batch - 1;
        images[half] += kImageStride;
      }
      int ones[2] = {};
      unrolled<A::kTerms * kStages>([&](auto step) BNNRT_INLINE {
        constexpr int kNext = (step + 1) % (A::kTerms * kStages), kFirst = step % kStages * Tile::stage_slices;
        constexpr int kCount = least(Tile::stage_slices, A::kSlices - kFirst);
        constexpr Term kTerm = Layer::terms[step / kStages], kNextTerm = Layer::terms[kNext / kStages];
        constexpr bool kLast = kNext == 0, kShifts = kNext % kStages == 0 && kNextTerm.shift > 0;
        const auto fetch_next = [&]() BNNRT_INLINE {
          if constexpr (kLast) loader.advance(inputs);
          if constexpr (kLast || !kHolds) fetch(Index<kNext>{});
        };
        u32 a[kCount][A::kParts][4];
#pragma unroll
        for (int slice = 0; slice < kCount; ++slice) {
          A::split(a[slice], loaded, kHolds * kTerm.plane * kPlaneRegisters / 2 + slice);
          if constexpr (kTerm.counted) A::count_ones(ones, a[slice]);
        }
        if constexpr (step == 0) epilogue.prefetch(sites, Tile::lookahead * kImageStride);
        if constexpr (!Tile::overlap) fetch_next();
        A::template multiply<kTerm.filter_plane * A::kSlices + kFirst, (step > 0)>(product, sums, a);
        if constexpr (Tile::overlap) {
          if constexpr (step > 0) product.template wait<1>();
          fetch_next();
        }
        if constexpr (kLast) loader.release();
        if (kLast && tile == 0 && u32(starting_team) < Tile::teams - 1) pass_baton(starting_team);
        if constexpr (kLast || kShifts || !Tile::overlap) product.finish(sums);
        if constexpr (kShifts) shift_up(sums, kNextTerm), shift_up(ones, kNextTerm);
        if constexpr (A::kTerms * kStages > 1) end_basic_block(A::kBits ? ones[0] | ones[1] : tile);
      });
      epilogue.finish(sums, ones, sites, live);
    }
  }
};
