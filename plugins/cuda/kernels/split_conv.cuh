// The kernel for few rows, and for filters too deep for shared memory.
//
// Mapping: a block takes 16 pixels by 32 channels. Its Tile::warps share K between them, and the first adds up their
// sums. Each filter goes from global memory straight into a fragment.
// Bound: the latency of its loads, which is why K is split. With many rows, reading the filters again for every 16.
#pragma once

#include "epilogue/epilogue.cuh"

BNNRT_CONCEPT(SplitTile, Its::warps, Its::stage_slices);

template <BlockShape Block, ProductLayer Layer, SplitTile Tile>
class SplitConv {
  using A = Operand<Layer>;
  static constexpr int kSlices = Tile::stage_slices, kLoads = A::loads(kSlices),
                       kRegisters = Gather<Layer>::kLoadRegisters;
  static constexpr int kTurns = ceil_div(A::kSlices, kSlices* Tile::warps);
  static_assert(kSlices * A::kElements % Layer::vector == 0, "a stage is a whole number of loads");

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    release_next_kernel();
    tile(arguments, 16 * blockIdx.x, 32 * blockIdx.y, [] { await_previous_kernel(); });
  }

  // Reads only constants until it has called `await`.
  template <class Await>
  static __forceinline__ void tile(const Arguments<1>& arguments, u32 first_row, int first_column, Await await) {
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0) % Tile::warps, lane = threadIdx.x % 32;
    Site sites[2];
    bool live[2];
    Rows<Layer>::clamped_sites(first_row, arguments.batch, sites, live);
    Epilogue<Layer, 32, Layer::columns> epilogue(arguments, arguments.table + first_column, first_column, sites);
    typename A::Filters b[kSlices];
    const auto fetch_filters = [&](int plane, int stage) BNNRT_INLINE {
      const char* filters = arguments.filters + i64(first_column) * A::kChunks * 16 + 4 * lane;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        A::template fetch_filters<A::kChunks>(b[slice], filters, plane * A::kSlices + stage * kSlices + slice);
    };
    fetch_filters(Layer::terms[0].filter_plane, warp);
    await();
    if (warp == 0) epilogue.prefetch(sites);

    u32 sums[16] = {};
    int ones[2] = {};
    unrolled<A::kTerms>([&](auto index) BNNRT_INLINE {
      constexpr Term kTerm = Layer::terms[index];
      constexpr bool kHeld =
          index == 0 || (kTurns == 1 && Layer::terms[most(0, index - 1)].filter_plane == kTerm.filter_plane);
      const char* input = arguments.inputs[0] + kTerm.plane * Gather<Layer>::kPlaneBytes;
      shift_up(sums, kTerm), shift_up(ones, kTerm);
#pragma unroll 2
      for (int turn = 0; turn < kTurns; ++turn) {
        const int stage = turn * Tile::warps + warp;
        if (turn > 0 || !kHeld) fetch_filters(kTerm.filter_plane, stage);
        u32 loaded[2][kLoads * kRegisters];
        Gather<Layer>::template fetch_from<kLoads>(loaded, input, sites, stage * kLoads);
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          u32 a[A::kParts][4];
          A::split(a, loaded, slice);
          if constexpr (kTerm.counted) A::count_ones(ones, a);
          A::template multiply_alone<Block::unit>(sums, a, b[slice]);
        }
      }
    });
    if constexpr (Tile::warps > 1) gather_in_first_warp(sums, ones, warp, lane);
    if (warp == 0) epilogue.finish(sums, ones, sites, live);
  }

 private:
  static __forceinline__ void gather_in_first_warp(u32 (&sums)[16], int (&ones)[2], int warp, int lane) {
    __shared__ u32 partial[Tile::warps][18][32];
#pragma unroll
    for (int i = 0; i < 18; ++i) partial[warp][i][lane] = i < 16 ? sums[i] : ones[i - 16];
    __syncthreads();
    if (warp > 0) return;
#pragma unroll
    for (int other = 1; other < Tile::warps; ++other) {
      for (int i = 0; i < 16; ++i) sums[i] = A::add(sums[i], partial[other][i][lane]);
      for (int i = 0; i < 2; ++i) ones[i] += partial[other][16 + i][lane];
    }
  }
};
