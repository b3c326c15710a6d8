// Runs one portable layer on the CPU, a tile at a time: its core, and then its epilogue while the tile is in the cache.
#pragma once

#include <functional>

#include "cpu/core.h"

namespace bnnrt {

// Calls body(i) for every i below count, on the host's threads.
using ParallelFor = std::function<void(size_t count, const std::function<void(size_t)>& body)>;

class CpuLayer {
 public:
  // `constants` are the layer's weights, zero points and table, where it has them. They are copied.
  CpuLayer(const Layer& layer, std::vector<Tensor> constants);

  // `layer` is the same one, sized.
  void run(const Layer& layer, const std::vector<Tensor>& operands, const std::vector<void*>& results, int64_t batch,
           const ParallelFor& parallel_for) const;

 private:
  struct Task;

  std::unique_ptr<CpuCore> make_core(const Layer& layer, const std::vector<Tensor>& constants) const;
  void arrange_table(const Layer& layer, const float* table);
  void run_tile(const Layer& layer, const std::vector<Tensor>& operands, void* values, uint32_t* bits, const Tile& tile,
                Task& task) const;
  Rows<const float> shortcut(const Layer& layer, const Tensor& tensor, const Tile& tile, Task& task) const;
  Rows<const float> gate(const Layer& layer, const Tensor& tensor, const Tile& tile, Task& task) const;
  void pool_bits(const Layer& layer, const uint32_t* unpooled, uint32_t* bits, int64_t first_line,
                 int64_t last_line) const;

  const Kernels& kernels_ = cpu_kernels();
  const int64_t stride_;
  const bool pools_;
  std::unique_ptr<CpuLayer> phases_;  // of a transposed convolution, which comes first
  std::unique_ptr<CpuCore> core_, shortcut_, gate_;
  Buffer<float> table_;                   // [row][stride]
  std::vector<uint32_t> below_, invert_;  // the sign step's masks; with no pool between them, below_ is both
};

}  // namespace bnnrt
