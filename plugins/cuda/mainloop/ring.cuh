// The barriers of a ring in shared memory, between warps that fill its slots and warps that read them. Each side counts
// its own turns, from 0.
#pragma once

#include "ptx/copy.cuh"

template <int Slots>
class Ring {
 public:
  // By one warp. A __syncthreads() must follow before any other uses it.
  void initialise(int writers, int readers) {
    for (int i = threadIdx.x % 32; i < 2 * Slots; i += 32) barriers_[i].initialise(i < Slots ? writers : readers);
    __syncwarp();
  }

  Barrier& filled(u32 turn) { return barriers_[turn % Slots]; }
  Barrier& emptied(u32 turn) { return barriers_[Slots + turn % Slots]; }

  // Both return the turn's slot.
  u32 await_room(u32 turn) {
    if (turn >= Slots) emptied(turn).wait(turn / Slots - 1);
    return turn % Slots;
  }
  u32 await_data(u32 turn) {
    filled(turn).wait(turn / Slots);
    return turn % Slots;
  }

 private:
  Barrier barriers_[2 * Slots];
};
