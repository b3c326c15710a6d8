// Rings through which a block's filters stream, a stage to a slot. Every thread calls start(), and then for each stage
// acquire(), refill() once its products are issued, and release() once they are done.
#pragma once

#include "layer.cuh"
#include "ptx/copy.cuh"

// Order::kCount stages of `Chunks` chunks, each of which is one of the Order::kStored in global memory. A piece is one
// block of eight columns, and is contiguous there.
template <class Tile, class Order, int Chunks>
struct RingSlots {
  static constexpr int kPieces = Tile::columns / 8, kPieceBytes = 128 * Chunks;

  static const char* piece(const char* filters, int index, int stage) {
    return filters + (i64(index) * Order::kStored + Order::stored(stage)) * kPieceBytes;
  }

  uint4 slots[Tile::slots][kPieces][kPieceBytes / 16];
};

// Filled by the copy engine of sm_90, so that teams need not wait for each other. With Tile::paired, two blocks of a
// cluster take the same columns, and each fetches half of every stage for both.
template <class Tile, class Order, int Chunks>
class BulkRing : RingSlots<Tile, Order, Chunks> {
  using Slots = RingSlots<Tile, Order, Chunks>;
  static constexpr int kBlocks = Tile::paired ? 2 : 1;
  // Stages that are requested ahead. The two slots to spare mean that a request seldom waits for the slowest team.
  static constexpr int kLead = least(Tile::slots - 2, Order::kCount);
  static_assert(Slots::kPieces <= 32 && kLead <= 4 * Tile::teams);

 public:
  __forceinline__ void start(const char* filters, int warp) {
    if (threadIdx.x < Tile::slots) {
      arrived_[threadIdx.x].initialise(1);
      consumed_[threadIdx.x].initialise(4 * Tile::teams * kBlocks);
    }
    if constexpr (Tile::paired)
      sync_cluster();
    else
      __syncthreads();
    if (warp < kLead) request(filters, warp);
  }

  __forceinline__ const void* acquire(int stage) const {
    arrived_[stage % Tile::slots].wait(stage / Tile::slots);
    return this->slots[stage % Tile::slots];
  }

  __forceinline__ void refill(const char* filters, int warp, int stage) {
    if (stage + kLead < Order::kCount && stage % (4 * Tile::teams) == warp) request(filters, stage + kLead);
  }

  __forceinline__ void release(int stage) {
    const int lane = threadIdx.x % 32;
    if constexpr (Tile::paired) {
      if (lane < 2) consumed_[stage % Tile::slots].arrive_in(lane);
    } else if (lane == 0) {
      consumed_[stage % Tile::slots].arrive();
    }
  }

 private:
  // The warps take turns at this, a lane for each piece.
  __forceinline__ void request(const char* filters, int stage) {
    const int piece = threadIdx.x % 32, slot = stage % Tile::slots;
    if (stage >= Tile::slots) consumed_[slot].wait(stage / Tile::slots - 1);
    if (piece == 0) arrived_[slot].arrive_expecting(sizeof this->slots[0]);
    if (piece < Slots::kPieces && piece % kBlocks == blockIdx.y % kBlocks) {
      const char* from = Slots::piece(filters, piece, stage);
      if constexpr (Tile::paired)
        arrived_[slot].copy_to_pair(this->slots[slot][piece], from, Slots::kPieceBytes);
      else
        arrived_[slot].copy(this->slots[slot][piece], from, Slots::kPieceBytes);
    }
    __syncwarp();
  }

  Barrier arrived_[Tile::slots], consumed_[Tile::slots];
};

// Filled by all threads, on sm_80 and later. One barrier a stage says both that it has arrived and that the one before
// it is free.
template <class Tile, class Order, int Chunks>
class ThreadRing : RingSlots<Tile, Order, Chunks> {
  using Slots = RingSlots<Tile, Order, Chunks>;
  static constexpr int kLead = Tile::slots - 1;

 public:
  __forceinline__ void start(const char* filters, int) {
#pragma unroll
    for (int stage = 0; stage < kLead; ++stage) request(filters, stage);
  }

  __forceinline__ const void* acquire(int stage) const {
    await_copies<kLead - 1>();
    __syncthreads();
    return this->slots[stage % Tile::slots];
  }

  __forceinline__ void refill(const char* filters, int, int stage) { request(filters, stage + kLead); }
  void release(int) const {}

 private:
  __forceinline__ void request(const char* filters, int stage) {
    constexpr int kPerPiece = Slots::kPieceBytes / 16, kThreads = 128 * Tile::teams;
    static_assert(!Tile::paired && Slots::kPieces * kPerPiece % kThreads == 0);
#pragma unroll
    for (int first = 0; first < Slots::kPieces * kPerPiece; first += kThreads) {
      const u32 piece = (first + threadIdx.x) / kPerPiece, at = (first + threadIdx.x) % kPerPiece;
      if (stage < Order::kCount)
        copy_16(&this->slots[stage % Tile::slots][piece][at], Slots::piece(filters, piece, stage) + 16 * at);
    }
    commit_copies();
  }
};
