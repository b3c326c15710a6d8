// Rings through which a block's filters stream, a stage to a slot. Every thread calls start(), and then for each stage
// acquire(), refill() once its products are issued, and release() once they are done.
#pragma once

#include "layer.cuh"
#include "ptx/copy.cuh"

namespace bnnrt {

// `Stages` stages of `Chunks` chunks. A piece is one block of eight columns, and is contiguous in global memory.
template <class T, int Stages, int Chunks>
struct RingSlots {
  static constexpr int kPieces = T::columns / 8, kPieceBytes = 128 * Chunks;

  static const char* piece(const char* filters, int index, int stage) {
    return filters + (i64(index) * Stages + stage) * kPieceBytes;
  }

  uint4 slots[T::slots][kPieces][kPieceBytes / 16];
};

// Filled by the copy engine of sm_90, so that teams need not keep in step. With T::paired, two blocks of a cluster take
// the same columns, and each fetches half of every stage for both.
template <class T, int Stages, int Chunks>
class BulkRing : RingSlots<T, Stages, Chunks> {
  using Slots = RingSlots<T, Stages, Chunks>;
  static constexpr int kBlocks = T::paired ? 2 : 1;
  // Stages that are requested ahead. The two slots to spare mean that a request seldom waits for the slowest team.
  static constexpr int kLead = least(T::slots - 2, Stages);
  static_assert(Slots::kPieces <= 32 && kLead <= 4 * T::teams);

 public:
  __forceinline__ void start(const char* filters, int warp) {
    if (threadIdx.x < T::slots) {
      arrived_[threadIdx.x].initialise(1);
      consumed_[threadIdx.x].initialise(4 * T::teams * kBlocks);
    }
    if constexpr (T::paired)
      sync_cluster();
    else
      __syncthreads();
    if (warp < kLead) request(filters, warp);
  }

  __forceinline__ const void* acquire(int stage) const {
    arrived_[stage % T::slots].wait(stage / T::slots);
    return this->slots[stage % T::slots];
  }

  __forceinline__ void refill(const char* filters, int warp, int stage) {
    if (stage + kLead < Stages && stage % (4 * T::teams) == warp) request(filters, stage + kLead);
  }

  __forceinline__ void release(int stage) {
    const int lane = threadIdx.x % 32;
    if constexpr (T::paired) {
      if (lane < 2) consumed_[stage % T::slots].arrive_in(lane);
    } else if (lane == 0) {
      consumed_[stage % T::slots].arrive();
    }
  }

 private:
  // The warps take turns at this, a lane for each piece.
  __forceinline__ void request(const char* filters, int stage) {
    const int piece = threadIdx.x % 32, slot = stage % T::slots;
    if (stage >= T::slots) consumed_[slot].wait(stage / T::slots - 1);
    if (piece == 0) arrived_[slot].arrive_expecting(sizeof this->slots[0]);
    if (piece < Slots::kPieces && piece % kBlocks == blockIdx.y % kBlocks) {
      const char* from = Slots::piece(filters, piece, stage);
      if constexpr (T::paired)
        arrived_[slot].copy_to_pair(this->slots[slot][piece], from, Slots::kPieceBytes);
      else
        arrived_[slot].copy(this->slots[slot][piece], from, Slots::kPieceBytes);
    }
    __syncwarp();
  }

  Barrier arrived_[T::slots], consumed_[T::slots];
};

// Filled by all threads, on sm_80 and later. One barrier a stage says both that it has arrived and that the one before
// it is free.
template <class T, int Stages, int Chunks>
class ThreadRing : RingSlots<T, Stages, Chunks> {
  using Slots = RingSlots<T, Stages, Chunks>;
  static constexpr int kLead = T::slots - 1;

 public:
  __forceinline__ void start(const char* filters, int) {
#pragma unroll
    for (int stage = 0; stage < kLead; ++stage) request(filters, stage);
  }

  __forceinline__ const void* acquire(int stage) const {
    await_copies<kLead - 1>();
    __syncthreads();
    return this->slots[stage % T::slots];
  }

  __forceinline__ void refill(const char* filters, int, int stage) { request(filters, stage + kLead); }
  void release(int) const {}

 private:
  __forceinline__ void request(const char* filters, int stage) {
    constexpr int kPerPiece = Slots::kPieceBytes / 16, kThreads = 128 * T::teams;
    static_assert(!T::paired && Slots::kPieces * kPerPiece % kThreads == 0);
#pragma unroll
    for (int first = 0; first < Slots::kPieces * kPerPiece; first += kThreads) {
      const u32 piece = (first + threadIdx.x) / kPerPiece, at = (first + threadIdx.x) % kPerPiece;
      if (stage < Stages)
        copy_16(&this->slots[stage % T::slots][piece][at], Slots::piece(filters, piece, stage) + 16 * at);
    }
    commit_copies();
  }
};

}  // namespace bnnrt
