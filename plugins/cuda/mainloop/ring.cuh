// The barriers of a ring in shared memory, between warps that fill its slots and warps that read them. Each side counts
// its own turns, from 0.
#pragma once

#include "ptx/copy.cuh"

template <int Slots>
class Ring {
 public:
  // By every thread. A __syncthreads(), or a cluster's barrier, must follow.
  void initialise(int writers, int readers) {
    for (int slot = threadIdx.x; slot < Slots; slot += blockDim.x)
      filled_[slot].initialise(writers), emptied_[slot].initialise(readers);
  }

  Barrier& filled(u32 turn) { return filled_[turn % Slots]; }
  Barrier& emptied(u32 turn) { return emptied_[turn % Slots]; }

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
  Barrier filled_[Slots], emptied_[Slots];
};
