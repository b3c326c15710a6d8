// A run of small fully connected layers in one launch, for small batches on sm_90 and later.
//
// A cluster of blocks takes 16 samples through all the layers, each warp with 32 channels of each. Samples do not
// depend on each other, so the cluster's own barrier is all that stands between two layers, and a warp fetches its next
// filters while it waits there.
#pragma once

#include "kernels/pointwise.cuh"
#include "kernels/split_conv.cuh"
#include "ptx/copy.cuh"

namespace bnnrt {

template <class T, class... Layers>
class SplitChain {
  template <class L>
  struct OneWarp {
    static constexpr int warps = 1, stage_steps = L::chain_steps;
    static constexpr Unit unit = T::unit;
  };

 public:
  static __forceinline__ void run(const JointArguments<sizeof...(Layers)>& arguments) {
    release_next_kernel();
    int index = 0;
    ((layer<Layers>({arguments, arguments.layers[index]}, index), ++index), ...);
  }

 private:
  template <class L>
  static __forceinline__ void layer(const Arguments<1>& arguments, int index) {
    const auto await = [&] { index == 0 ? await_previous_kernel() : await_cluster(); };
    if constexpr (requires { L::sources; }) {
      using Pack = Pointwise<L, T>;
      await();
#pragma unroll
      for (int first = 0; first < 16 * Pack::kPerImage; first += T::blocks * T::threads)
        if (const u32 item = first + blockIdx.y * T::threads + threadIdx.x; item < 16 * Pack::kPerImage)
          Pack::item(arguments, 16 * Pack::kPerImage * blockIdx.x + item);
    } else if (const int column = 32 * (threadIdx.x / 32 * T::blocks + blockIdx.y); column < L::channels) {
      SplitConv<L, OneWarp<L>>::tile(arguments, 16 * blockIdx.x, column, await);
    } else {
      await();
    }
    __syncwarp();
    if (index + 1 < sizeof...(Layers)) arrive_in_cluster();
  }
};

}  // namespace bnnrt
