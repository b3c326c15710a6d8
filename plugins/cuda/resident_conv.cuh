// The main kernel, for binary and float-input layers alike: an implicit matrix product whose filters stay in shared
// memory.
//
// A block owns T::columns output channels. Each of its T::teams, four warps, takes tiles of 64 pixels by itself, with
// no barrier after the start: while one team is in its epilogue or waits for a load, the others feed the tensor cores.
// K goes in stages of T::stage_steps, and each stage's loads are issued a stage ahead, across tiles too.
#pragma once

#include "epilogue.cuh"
#include "schedule.cuh"

namespace bnnrt {

template <class L, class T>
class ResidentConv {
  using A = Operand<L>;
  using Product = bnnrt::Product<T::wgmma, L::math, T::columns, A::kChunks>;
  using Plan = Schedule<64, Rows<L>::kPerImage>;
  static constexpr int kStages = ceil_div(A::kSteps, T::stage_steps), kStageLoads = A::loads(T::stage_steps);
  static_assert(kStages == 1 || T::stage_steps * A::kElements % L::vector == 0, "a stage is a whole number of loads");

  struct Shared {
    uint4 filters[T::columns * A::kChunks];
    alignas(16) float table[most(1, kTableRows<L>)][T::columns];
    BlockCopy copy;
  };
  static_assert(sizeof(Shared) <= T::shared_bytes);

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int first_column = blockIdx.y * T::columns;

    release_next_kernel();
    shared.copy.start(shared.filters, arguments.filters + blockIdx.y * sizeof shared.filters, sizeof shared.filters);
    if constexpr (!L::integer_sign)
      for (int i = threadIdx.x; i < kTableRows<L> * T::columns; i += blockDim.x)
        shared.table[i / T::columns][i % T::columns] =
            arguments.table[i / T::columns * L::columns + first_column + i % T::columns];
    __syncthreads();

    const u32 team = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0), teams = T::teams * gridDim.x;
    const Plan plan(arguments.batch, T::waves * teams);
    for (u32 index = team * gridDim.x + blockIdx.x;; index += teams) {
      const auto run = plan.run(index);
      if (run.tiles == 0) break;
      walk(arguments, shared, first_column, run);
    }
    shared.copy.wait();  // a block with no work must still outlive its copy
  }

 private:
  static __forceinline__ void walk(const Arguments<1>& arguments, const Shared& shared, int first_column,
                                   typename Plan::Run run) {
    const u32 first_row = run.first_row + threadIdx.x % 128 / 32 * 16;
    Site sites[2] = {Rows<L>::site(first_row, 0), Rows<L>::site(first_row, 1)};
    const Gather<L> gather(arguments.inputs[0], sites);
    Epilogue<L, T::columns, T::columns> epilogue(arguments, shared.table[0], first_column, sites);
    const Product product(shared.filters);

    // Rows past the batch read its last image and store nothing.
    int images[2] = {sites[0].image, sites[1].image};
    const int last_image = arguments.batch - 1;
    u32 loaded[2][kStageLoads * Gather<L>::kLoadRegisters];
    await_previous_kernel();
    gather.template fetch<0, kStageLoads>(loaded, {min(images[0], last_image), min(images[1], last_image)});
    shared.copy.wait();

    u32 sums[T::columns / 2] = {};
#pragma unroll 1
    for (int tile = 0; tile < run.tiles; ++tile) {
      bool live[2];
      for (int half = 0; half < 2; ++half) {
        live[half] = images[half] <= last_image;
        sites[half].image = min(images[half], last_image);
        images[half] += Plan::kImageStep;
      }
      int ones[2] = {};
      unrolled<kStages>([&](auto stage) BNNRT_INLINE {
        constexpr int kFirst = stage * T::stage_steps, kCount = least(T::stage_steps, A::kSteps - kFirst);
        u32 a[kCount][A::kParts][4];
#pragma unroll
        for (int step = 0; step < kCount; ++step) A::split(a[step], loaded, step, ones);
        if constexpr (stage == 0) epilogue.prefetch(sites);
        if constexpr (stage + 1 < kStages)
          gather.template fetch<(stage + 1) * kStageLoads, kStageLoads>(loaded, {sites[0].image, sites[1].image});
        else
          gather.template fetch<0, kStageLoads>(loaded, {min(images[0], last_image), min(images[1], last_image)});
        multiply<kFirst>(product, sums, a);
        if constexpr (kStages > 1) end_basic_block(A::kBits ? ones[0] | ones[1] : tile);
      });
      epilogue.finish(sums, ones, sites, live);
    }
  }

  template <int First, int Count>
  static __forceinline__ void multiply(const Product& product, u32 (&sums)[T::columns / 2],
                                       u32 (&a)[Count][A::kParts][4]) {
    if constexpr (T::wgmma) {
#pragma unroll
      for (int i = 0; i < Count * A::kParts * 4; ++i)
        asm volatile("" : "+r"((&a[0][0][0])[i]));  // ready before the fence
    }
    product.begin();
    unrolled<Count * A::kParts * L::filter_parts>([&](auto index) BNNRT_INLINE {
      constexpr int kStep = index / L::filter_parts / A::kParts, kPart = index / L::filter_parts % A::kParts;
      constexpr int kFilterPart = index % L::filter_parts;
      if constexpr (A::multiplies(kPart, kFilterPart))
        product.template step<(First + index > 0)>(sums, a[kStep][kPart],
                                                   (First + kStep) * L::filter_parts + kFilterPart);
    });
    product.end(sums);
  }
};

}  // namespace bnnrt
