// A run of small fully connected layers in one launch, for small batches on sm_90 and later.
//
// Mapping: a cluster of blocks takes 16 samples through all the layers, each warp with 32 channels of each.
// Bound: latency, of one round of loads and one barrier for each layer.
//
// Samples do not depend on each other, so the cluster's own barrier is all that stands between two layers, and a warp
// fetches its next filters while it waits there.
#pragma once

#include "kernels/pointwise.cuh"
#include "kernels/split_conv.cuh"
#include "ptx/copy.cuh"

template <BlockShape Block, EpilogueLayer... Layers>
class SplitChain {
  template <class Layer>
  struct OneWarp {
    static constexpr int warps = 1, stage_slices = Operand<Layer>::kSlices;
  };

 public:
  static __forceinline__ void run(const FusedArguments<sizeof...(Layers)>& arguments) {
    release_next_kernel();
    int index = 0;
    ((layer<Layers>({arguments, arguments.layers[index]}, index), ++index), ...);
  }

 private:
  template <class Layer>
  static __forceinline__ void layer(const Arguments<1>& arguments, int index) {
    const auto await = [&] { index == 0 ? await_previous_kernel() : await_cluster(); };
    if constexpr (requires { Layer::sources; }) {
      constexpr int kItems = 16 * kEights<Layer> * Layer::height * Layer::width;
      await();
#pragma unroll
      for (int first = 0; first < kItems; first += Block::cluster * Block::threads)
        if (const u32 item = first + blockIdx.y * Block::threads + threadIdx.x; item < kItems)
          Pointwise<Block, Layer>::item(arguments, kItems * blockIdx.x + item);
    } else if (const int column = 32 * (threadIdx.x / 32 * Block::cluster + blockIdx.y); column < Layer::channels) {
      SplitConv<Block, Layer, OneWarp<Layer>>::tile(arguments, 16 * blockIdx.x, column, await);
    } else {
      await();
    }
    __syncwarp();
    if (index + 1 < sizeof...(Layers)) arrive_in_cluster();
  }
};
