// The main kernel, for binary and float-input layers alike: an implicit matrix product whose filters stay in shared
// memory.
//
// A block owns T::columns output channels. Each of its T::teams, four warps, takes tiles of 64 pixels by itself: while
// one team is in its epilogue or waits for a load, the others feed the tensor cores. K goes in stages of
// T::stage_steps, and each stage's loads are issued a stage ahead, across tiles too. Teams that start together stay
// in step, and so leave the tensor cores idle together; with T::stagger, each starts as the one before it first
// finishes.
#pragma once

#include "epilogue/epilogue.cuh"
#include "mainloop/loader.cuh"
#include "mainloop/tile_scheduler.cuh"

namespace bnnrt {

template <class L, class T>
class ResidentConv {
  using A = Operand<L>;
  using Plan = Schedule<64, Rows<L>::kPerImage>;
  using Feed = Choose<(T::slots > 0), StagedFeed<L, T, Plan::kImageStep>, DirectFeed<L, T, Plan::kImageStep>>;
  static constexpr int kStages = ceil_div(A::kSteps, T::stage_steps), kStageLoads = A::loads(T::stage_steps);
  static_assert(kStages == 1 || T::stage_steps * A::kElements % L::vector == 0, "a stage is a whole number of loads");
  // With one stage, ptxas gives the next tile's loads the very registers that the products are still reading.
  static_assert(kStages > 1 || !T::overlap);

  struct Shared {
    uint4 filters[T::columns * A::kChunks];
    alignas(16) float table[most(1, kTableRows<L>)][T::columns];
    typename Feed::Ring rings[T::teams];
    BlockCopy copy;
  };
  static_assert(sizeof(Shared) <= T::shared_bytes);

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int first_column = blockIdx.y * T::columns;
    const u32 warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), team = warp / 4, teams = T::teams * gridDim.x;

    release_next_kernel();
    shared.copy.start(shared.filters, arguments.filters + blockIdx.y * sizeof shared.filters, sizeof shared.filters);
    if (threadIdx.x % 128 == 32) shared.rings[team].initialise();
    if constexpr (!L::integer_sign) copy_table<L>(shared.table, arguments.table + first_column);
    __syncthreads();

    const Plan plan(arguments.batch, T::waves * teams);
    u32 turn = 0;
    for (u32 index = team * gridDim.x + blockIdx.x;; index += teams) {
      const auto run = plan.run(index);
      if (run.tiles == 0) break;
      const u32 first_row = run.first_row + warp % 4 * 16;
      Site sites[2] = {Rows<L>::site(first_row, 0), Rows<L>::site(first_row, 1)};
      Feed feed(arguments, shared.rings[team], turn, run.first_row, sites, run.tiles);
      walk(arguments, shared, first_column, feed, sites, run.tiles, T::stagger && index < teams ? team : -1);
    }
    shared.copy.wait();  // a block with no work must still outlive its copy
  }

 private:
  static __forceinline__ void walk(const Arguments<1>& arguments, const Shared& shared, int first_column, Feed& feed,
                                   Site (&sites)[2], int tiles, int starting_team) {
    const Gather<L> gather(sites);
    Epilogue<L, T::columns, T::columns> epilogue(arguments, shared.table[0], first_column, sites);
    const Product<T::unit, L::math, T::columns, A::kChunks> product(shared.filters);

    // With one stage, a register is padding in every tile or in none, so its zero lasts.
    u32 loaded[2][kStageLoads * Gather<L>::kLoadRegisters] = {};
    constexpr bool kClear = kStages > 1;
    typename Feed::Address inputs[2];
    await_previous_kernel();
    feed.start(inputs);
    gather.template fetch<0, kStageLoads, kClear>(loaded, inputs);
    shared.copy.wait();
    if (starting_team > 0) await_baton(starting_team);

    int images[2] = {sites[0].image, sites[1].image};
    u32 sums[T::columns / 2] = {};
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      bool live[2];
      for (int half = 0; half < 2; ++half) {
        live[half] = Plan::kImageStep == 1 || images[half] < arguments.batch;
        sites[half].image = live[half] ? images[half] : arguments.batch - 1;
        images[half] += Plan::kImageStep;
      }
      int ones[2] = {};
      unrolled<kStages>([&](auto stage) BNNRT_INLINE {
        constexpr int kFirst = stage * T::stage_steps, kCount = least(T::stage_steps, A::kSteps - kFirst);
        constexpr int kNext = (stage + 1) % kStages;
        constexpr bool kLast = kNext == 0;
        const auto fetch_next = [&]() BNNRT_INLINE {
          if constexpr (kLast) feed.advance(inputs);
          gather.template fetch<kNext * kStageLoads, kStageLoads, kClear>(loaded, inputs);
        };
        u32 a[kCount][A::kParts][4];
#pragma unroll
        for (int step = 0; step < kCount; ++step) A::split(a[step], loaded, step, ones);
        if constexpr (stage == 0) epilogue.prefetch(sites, T::lookahead * Plan::kImageStep);
        if constexpr (!T::overlap) fetch_next();
        A::template multiply<kFirst, (stage > 0)>(product, sums, a);
        if constexpr (T::overlap) {
          if constexpr (stage > 0) product.template wait<1>();
          fetch_next();
        }
        if constexpr (kLast) feed.release();
        if (kLast && tile == 0 && u32(starting_team) < T::teams - 1) pass_baton(starting_team);
        if constexpr (kLast || !T::overlap) product.finish(sums);
        if constexpr (kStages > 1) end_basic_block(A::kBits ? ones[0] | ones[1] : tile);
      });
      epilogue.finish(sums, ones, sites, live);
    }
  }
};

}  // namespace bnnrt
