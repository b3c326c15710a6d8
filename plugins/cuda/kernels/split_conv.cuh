// The kernel for few rows, and for filters too deep for shared memory: a block takes 16 pixels by 32 channels, its
// T::warps share K between them, and each filter goes from global memory straight into a fragment.
#pragma once

#include "epilogue/epilogue.cuh"

namespace bnnrt {

template <class L, class T>
class SplitConv {
  using A = Operand<L>;
  static constexpr int kSteps = T::stage_steps, kLoads = A::loads(kSteps), kRegisters = Gather<L>::kLoadRegisters;
  static constexpr int kTurns = ceil_div(A::kSteps, kSteps* T::warps);
  static_assert(kSteps * A::kElements % L::vector == 0, "a stage is a whole number of loads");

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    release_next_kernel();
    tile(arguments, 16 * blockIdx.x, 32 * blockIdx.y, [] { await_previous_kernel(); });
  }

  // Reads only constants until it has called `await`.
  template <class Await>
  static __forceinline__ void tile(const Arguments<1>& arguments, u32 first_row, int first_column, Await await) {
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0) % T::warps, lane = threadIdx.x % 32;
    Site sites[2];
    bool live[2];
    Rows<L>::clamped_sites(first_row, arguments.batch, sites, live);
    Epilogue<L, 32, L::columns> epilogue(arguments, arguments.table + first_column, first_column, sites);
    typename A::Filters b[kSteps];
    const auto fetch_filters = [&](int stage) BNNRT_INLINE {
      const char* filters = arguments.filters + i64(first_column) * A::kChunks * 16 + 4 * lane;
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        A::template fetch_filters<A::kChunks>(b[step], filters, stage * kSteps + step);
    };
    fetch_filters(warp);
    await();
    if (warp == 0) epilogue.prefetch(sites);

    u32 sums[16] = {};
    int ones[2] = {};
#pragma unroll 2
    for (int turn = 0; turn < kTurns; ++turn) {
      const int stage = turn * T::warps + warp;
      if (turn > 0) fetch_filters(stage);
      u32 loaded[2][kLoads * kRegisters];
      Gather<L>::template fetch_from<kLoads>(loaded, arguments.inputs[0], sites, stage * kLoads);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        u32 a[A::kParts][4];
        A::split(a, loaded, step, ones);
        A::template multiply_alone<T::unit>(sums, a, b[step]);
      }
    }
    if constexpr (T::warps > 1) gather_in_first_warp(sums, ones, warp, lane);
    if (warp == 0) epilogue.finish(sums, ones, sites, live);
  }

 private:
  static __forceinline__ void gather_in_first_warp(u32 (&sums)[16], int (&ones)[2], int warp, int lane) {
    __shared__ u32 partial[T::warps][18][32];
#pragma unroll
    for (int i = 0; i < 18; ++i) partial[warp][i][lane] = i < 16 ? sums[i] : ones[i - 16];
    __syncthreads();
    if (warp > 0) return;
#pragma unroll
    for (int other = 1; other < T::warps; ++other) {
      for (int i = 0; i < 16; ++i) sums[i] = A::add(sums[i], partial[other][i][lane]);
      for (int i = 0; i < 2; ++i) ones[i] += partial[other][16 + i][lane];
    }
  }
};

}  // namespace bnnrt
