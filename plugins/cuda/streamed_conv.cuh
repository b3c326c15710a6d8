// The kernel for many rows and filters too deep for shared memory, on sm_90: a block takes T::teams tiles of 64 pixels
// by T::columns channels, and the filters stream through a ring, T::stage_steps at a time. With T::paired, two blocks
// of a cluster take the same columns, and each fetches half of every stage for both.
#pragma once

#include "copy.cuh"
#include "epilogue.cuh"

namespace bnnrt {

template <class L, class T>
class StreamedConv {
  using A = Operand<L>;
  static constexpr int kSteps = T::stage_steps, kLoads = A::loads(kSteps), kRegisters = Gather<L>::kLoadRegisters;
  static constexpr int kStages = A::kSteps / kSteps, kChunks = 2 * kSteps * L::filter_parts;
  static constexpr int kBlocks = T::paired ? 2 : 1, kPieces = T::columns / 8, kBandRows = 16 / kBlocks;
  // Stages that are requested ahead. The two slots to spare mean that a request seldom waits for the slowest team.
  static constexpr int kLead = least(T::slots - 2, kStages);
  static_assert(A::kSteps % kSteps == 0 && kSteps * A::kElements % L::vector == 0 && kPieces <= 32 &&
                kLead <= 4 * T::teams);

  struct Shared {
    uint4 slots[T::slots][kPieces][8 * kChunks];  // a piece is one block of eight columns
    Barrier arrived[T::slots], consumed[T::slots];
  };
  static_assert(sizeof(Shared) <= T::shared_bytes);

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), rank = blockIdx.y % kBlocks;

    // Blocks that run together cover a band of rows and a few tiles of columns, which the L2 cache can hold.
    const u32 across = gridDim.y / kBlocks, order = blockIdx.y / kBlocks * gridDim.x + blockIdx.x;
    const u32 band = order / (kBandRows * across), within = order % (kBandRows * across);
    const u32 band_rows = min(kBandRows, gridDim.x - band * kBandRows);
    const u32 row_tile = (band * kBandRows + within % band_rows) * kBlocks + rank;
    const int first_column = within / band_rows * T::columns;

    release_next_kernel();
    if (threadIdx.x < T::slots) {
      shared.arrived[threadIdx.x].initialise(1);
      shared.consumed[threadIdx.x].initialise(4 * T::teams * kBlocks);
    }
    if constexpr (T::paired)
      sync_cluster();
    else
      __syncthreads();
    multiply(arguments, shared, warp, (row_tile * 4 * T::teams + warp) * 16, first_column);
    if constexpr (T::paired) sync_cluster();  // the other block may yet arrive at this one's barriers
  }

 private:
  // The warps take turns at this, a lane for each piece.
  static __forceinline__ void request(Shared& shared, const char* filters, int stage) {
    const int piece = threadIdx.x % 32, slot = stage % T::slots;
    if (stage >= T::slots) shared.consumed[slot].wait(stage / T::slots - 1);
    if (piece == 0) shared.arrived[slot].arrive_expecting(sizeof shared.slots[0]);
    const char* from = filters + (i64(piece) * A::kChunks + stage * kChunks) * 128;
    if (piece < kPieces && piece % kBlocks == blockIdx.y % kBlocks) {
      if constexpr (T::paired)
        shared.arrived[slot].copy_to_pair(shared.slots[slot][piece], from, 128 * kChunks);
      else
        shared.arrived[slot].copy(shared.slots[slot][piece], from, 128 * kChunks);
    }
    __syncwarp();
  }

  static __forceinline__ void multiply(const Arguments<1>& arguments, Shared& shared, int warp, u32 first_row,
                                       int first_column) {
    const char* filters = arguments.filters + i64(first_column) * A::kChunks * 16;
    if (warp < kLead) request(shared, filters, warp);
    Site sites[2];
    bool live[2];
    Rows<L>::clamped_sites(first_row, arguments.batch, sites, live);
    u32 loaded[2][kLoads * kRegisters], sums[T::columns / 2] = {};
    int ones[2] = {};
    await_previous_kernel();
    Gather<L>::template fetch_from<kLoads>(loaded, arguments.inputs[0], sites, 0);

#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      const int slot = stage % T::slots, lane = threadIdx.x % 32;
      u32 a[kSteps][A::kParts][4];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) A::split(a[step], loaded, step, ones);
      Gather<L>::template fetch_from<kLoads>(loaded, arguments.inputs[0], sites, min(stage + 1, kStages - 1) * kLoads);
      shared.arrived[slot].wait(stage / T::slots);
      const Product<Unit::kWarpgroup, L::math, T::columns, kChunks> product(shared.slots[slot]);
      A::template multiply<0, true>(product, sums, a);
      if (stage + kLead < kStages && stage % (4 * T::teams) == warp) request(shared, filters, stage + kLead);
      product.finish(sums);
      if constexpr (T::paired) {
        if (lane < 2) shared.consumed[slot].arrive_in(lane);
      } else if (lane == 0) {
        shared.consumed[slot].arrive();
      }
    }

    unrolled<T::columns / 64>([&](auto part) BNNRT_INLINE {
      const int column = first_column + 64 * part;
      Epilogue<L, 64, L::columns> epilogue(arguments, arguments.table + column, column, sites);
      epilogue.prefetch(sites);
      epilogue.finish(reinterpret_cast<const u32(&)[32]>(sums[32 * part]), ones, sites, live);
    });
  }
};

}  // namespace bnnrt
