// The part of a layer that yields a value for each pixel and channel.
#pragma once

#include <memory>

#include "cpu/stage.h"

namespace bnnrt {

// One task's memory for a core.
struct Workspace {
  Stage<float> float_stage;
  Stage<uint8_t> bit_stage;
  Scratch<float> floats, unpicked, line;
  Scratch<int32_t> counts;
  Scratch<const int32_t*> offsets;
  Scratch<uint8_t> patches;
  Scratch<Trits> left, right;
  int64_t image = -1;  // that `right` holds
};

// It holds what no size changes, and is given its layer again, sized, for each run.
class CpuCore {
 public:
  virtual ~CpuCore() = default;
  virtual Cost cost(const Layer& layer) const = 0;
  // `inputs` is the first of the core's tensors. The result lasts until the workspace's next use.
  virtual Sums compute(const Layer& layer, const Tensor* inputs, const Tile& tile, Workspace& workspace) const = 0;
};

// Each copies the constants into the kernels' own order.
std::unique_ptr<CpuCore> binary_core(const Layer& layer, const uint32_t* weights, const Kernels& kernels);
std::unique_ptr<CpuCore> depthwise_core(const Layer& layer, const uint32_t* weights, const Kernels& kernels);
std::unique_ptr<CpuCore> few_bit_core(const Layer& layer, const uint32_t* weights, const float* zero_points,
                                      const Kernels& kernels);
std::unique_ptr<CpuCore> direct_core(const Layer& layer, const Tensor& weights, const float* zero_points,
                                     const Kernels& kernels);
// Some of the layer's operands, concatenated and pooled.
enum class Pooled { kInputs, kShortcut, kGate };
std::unique_ptr<CpuCore> pool_core(const Layer& layer, Pooled pooled, const Kernels& kernels);
std::unique_ptr<CpuCore> norm_core(const Layer& layer, const Kernels& kernels);
std::unique_ptr<CpuCore> line_softmax_core(const Kernels& kernels);
std::unique_ptr<CpuCore> scores_core(const Kernels& kernels);
std::unique_ptr<CpuCore> mix_core(const Kernels& kernels);
std::unique_ptr<CpuCore> softmax_core(const Layer& layer, const Kernels& kernels);

// Room for a tile, in whole vectors and groups of rows.
template <class T>
Rows<T> rows_in(Scratch<T>& scratch, const Tile& tile, int columns) {
  const int64_t stride = round_up(columns, kWidestVector);
  return {scratch.take(round_up(tile.pixels.count, kRowUnit) * stride), stride};
}

// Whether a tensor is already rows of floats, of whole vectors.
inline bool is_rows(const Port& port) {
  return port.encoding == Encoding::kFloat32 && port.interleaved() && port.channels % kWidestVector == 0;
}

// The input pixels that each further output pixel brings in.
inline int64_t fresh_pixels(const Window& window, const Port& input) {
  const auto along = [](const Slide& slide, int length) {
    return slide.size >= length ? slide.size : std::min(slide.size, slide.stride);
  };
  return int64_t(along(window.y, input.height)) * along(window.x, input.width);
}

}  // namespace bnnrt
