// Runs one portable layer on the CPU.
#pragma once

#include <functional>

#include "cpu/cpu_products.h"
#include "cpu/layer.h"

namespace bnnrt {

// Calls body(i) for every i below count, on the host's threads.
using ParallelFor = std::function<void(size_t count, const std::function<void(size_t)>& body)>;

class CpuLayer {
 public:
  // `constants` are the layer's weights, zero points and table, where it has them. They are copied into the kernels'
  // own order.
  CpuLayer(Layer layer, const std::vector<Tensor>& constants);

  const Layer& layer() const { return layer_; }
  void run(const std::vector<Tensor>& operands, const std::vector<void*>& results, int64_t batch,
           const ParallelFor& parallel_for) const;

 private:
  class Worker;

  void arrange_bits(const uint32_t* weights);
  void arrange_floats(const Tensor& weights);
  void take_zero_points(const Tensor& given);
  void arrange_table(const float* table);
  void pool_bits(const uint32_t* unpooled, uint32_t* bits, int64_t image, int y) const;

  Layer layer_;
  const CpuProducts& products_ = cpu_products();
  int stride_;                            // the channels, in whole panels
  int depth_ = 0;                         // of a patch, in words or floats
  std::vector<uint32_t> bit_panels_;      // [panel][depth][kPanel]
  std::vector<float> float_panels_;       // likewise
  std::vector<float> zero_points_;        // [input channel], of a uint8 image
  std::vector<int32_t> offsets_;          // [stride]: what a sum lacks where the whole patch is inside the image
  std::vector<int32_t> outside_;          // [tap][stride]: what each tap outside the image adds to that
  std::vector<float> table_;              // [row][stride]
  std::vector<uint32_t> below_, invert_;  // the sign step's masks; with no pool between them, below_ is both
  bool pools_ = false;
};

}  // namespace bnnrt
