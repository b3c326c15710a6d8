// The kernel for few rows, and for filters too deep for shared memory: a block takes 16 pixels by 32 channels, its
// T::warps share K between them, and each filter goes from global memory straight into a fragment.
#pragma once

#include "epilogue.cuh"

namespace bnnrt {

template <class L, class T>
class SplitConv {
  using A = Operand<L>;
  static constexpr int kSteps = T::stage_steps, kLoads = A::loads(kSteps), kRegisters = Gather<L>::kLoadRegisters;
  static constexpr int kTurns = ceil_div(A::kSteps, kSteps* T::warps);
  static_assert(kSteps * A::kElements % L::vector == 0, "a stage is a whole number of loads");

  using Filters = u32[kSteps * L::filter_parts][4][2];

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    __shared__ u32 partial[T::warps][18][32];
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const int first_column = blockIdx.y * 32;
    release_next_kernel();

    Site sites[2];
    bool live[2];
    Rows<L>::clamped_sites(16 * blockIdx.x, arguments.batch, sites, live);
    Epilogue<L, 32, L::columns> epilogue(arguments, arguments.table + first_column, first_column, sites);
    const char* filters = arguments.filters + i64(first_column) * A::kChunks * 16 + 4 * lane;
    Filters b;
    fetch_filters(b, filters, warp);
    await_previous_kernel();
    if (warp == 0) epilogue.prefetch(sites);

    u32 sums[16] = {};
    int ones[2] = {};
#pragma unroll 2
    for (int turn = 0; turn < kTurns; ++turn) {
      const int stage = turn * T::warps + warp;
      if (turn > 0) fetch_filters(b, filters, stage);
      u32 loaded[2][kLoads * kRegisters];
      Gather<L>::template fetch_from<kLoads>(loaded, arguments.inputs[0], sites, stage * kLoads);
      multiply(sums, ones, loaded, b);
    }

    if constexpr (T::warps > 1) {
#pragma unroll
      for (int i = 0; i < 18; ++i) partial[warp][i][lane] = i < 16 ? sums[i] : ones[i - 16];
      __syncthreads();
      if (warp > 0) return;
#pragma unroll
      for (int other = 1; other < T::warps; ++other)
#pragma unroll
        for (int i = 0; i < 18; ++i) {
          const u32 share = partial[other][i][lane];
          if (i >= 16)
            ones[i - 16] += share;
          else
            sums[i] = A::kBits ? sums[i] + share : __float_as_uint(__uint_as_float(sums[i]) + __uint_as_float(share));
        }
    }
    epilogue.finish(sums, ones, sites, live);
  }

 private:
  static __forceinline__ void fetch_filters(Filters& b, const char* filters, int stage) {
#pragma unroll
    for (int step = 0; step < kSteps * L::filter_parts; ++step) {
      const int chunk = 2 * (stage * kSteps * L::filter_parts + step);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        load_if<4>(&b[step][i / 2][i % 2], filters + (i64(i / 2) * A::kChunks + chunk + i % 2) * 128,
                   chunk < A::kChunks, 1);
    }
  }

  static __forceinline__ void multiply(u32 (&sums)[16], int (&ones)[2], const u32 (&loaded)[2][kLoads * kRegisters],
                                       const Filters& b) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      u32 a[A::kParts][4];
      A::split(a, loaded, step, ones);
#pragma unroll
      for (int i = 0; i < A::kParts * L::filter_parts * 4; ++i) {
        const int block = i % 4, part = i / 4 / L::filter_parts, filter_part = i / 4 % L::filter_parts;
        const u32(&column)[2] = b[step * L::filter_parts + filter_part][block];
        if (A::multiplies(part, filter_part))
          mma_sync<T::unit, L::math>(sums + 4 * block, a[part], column[0], column[1]);
      }
    }
  }
};

}  // namespace bnnrt
