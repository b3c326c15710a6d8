// The products that are computed in floats.
#include "cpu/core.h"

namespace bnnrt {
namespace {

float sign_of(const uint32_t* words, int index) { return words[index / 32] >> index % 32 & 1 ? 1 : -1; }

class DirectCore final : public CpuCore {
 public:
  DirectCore(const Layer& layer, const Tensor& weights, const float* zero_points, const Kernels& kernels)
      : input_(layer.inputs[0]), kernels_(kernels) {
    const int64_t taps = layer.window.taps(), depth = taps * input_.channels, panel = kernels.float_panel;
    filters_.resize(round_up(layer.channels, panel) * depth);
    for (int64_t channel = 0; channel < layer.channels; ++channel)
      for (int64_t tap = 0; tap < taps; ++tap)
        for (int c = 0; c < input_.channels; ++c) {
          const int64_t first = (channel * taps + tap) * weights.shape[3];
          const float weight = weights.element == Element::kFloat32
                                   ? static_cast<const float*>(weights.data)[first + c]
                                   : sign_of(static_cast<const uint32_t*>(weights.data) + first, c);
          filters_[(channel / panel * depth + tap * input_.channels + c) * panel + channel % panel] = weight;
        }
    signs_ = weights.element != Element::kFloat32;
    if (zero_points) zero_points_.assign(zero_points, zero_points + input_.channels);
  }

  Cost cost(const Layer& layer) const override {
    const int64_t columns = round_up(layer.channels, kWidestVector);
    return {double(columns) * layer.window.taps() * input_.channels / 16,
            4 * (columns + fresh_pixels(layer.window, layer.inputs[0]) * input_.channels), true};
  }

  Sums compute(const Layer& layer, const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    const Port& input = layer.inputs[0];
    View<float> view{layer.window, input.height, input.width, input.channels, 0, true};
    if (input.encoding == Encoding::kFloat32 && input.interleaved()) view.tensor = static_cast<float*>(inputs->data);
    const Windows<float> windows = workspace.float_stage.windows(view, tile, [&](Pixels pixels, Rows<float> to) {
      kernels_.read(input, inputs->data, pixels, to);
      for (size_t c = 0; c < zero_points_.size(); ++c)
        for (int row = 0; row < pixels.count; ++row) to[row][c] -= zero_points_[c];
    });
    const Rows<float> sums = rows_in(workspace.floats, tile, layer.channels);
    kernels_.multiply(windows, filters_.data(), signs_, tile.columns, sums);
    return {sums};
  }

 private:
  const Port input_;  // but for its sizes
  const Kernels& kernels_;
  bool signs_;
  Buffer<float> filters_;
  std::vector<float> zero_points_;
};

// A binary layer with one input channel a group has no bits to count side by side, so it unpacks them.
class DepthwiseCore final : public CpuCore {
 public:
  DepthwiseCore(const Layer& layer, const uint32_t* weights, const Kernels& kernels)
      : kernels_(kernels), stride_(round_up(layer.channels, kWidestVector)), taps_(layer.window.taps() * stride_) {
    for (int channel = 0; channel < layer.channels; ++channel)
      for (int tap = 0; tap < layer.window.taps(); ++tap) taps_[tap * stride_ + channel] = sign_of(weights++, 0);
  }

  Cost cost(const Layer& layer) const override {
    return {stride_ * (layer.window.taps() + 4) / 12., 4 * stride_ * (1 + fresh_pixels(layer.window, layer.inputs[0])),
            false};
  }

  Sums compute(const Layer& layer, const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    const Port& input = layer.inputs[0];
    const int copies = layer.channels / input.channels;
    const View<float> view{layer.window, input.height, input.width, layer.channels, float(layer.pad_value), false};
    const Windows<float> windows = workspace.float_stage.windows(view, tile, [&](Pixels pixels, Rows<float> to) {
      kernels_.read(input, inputs->data, pixels, to);
      for (int row = 0; row < pixels.count && copies > 1; ++row)
        for (int c = input.channels; c--;) std::fill_n(to[row] + c * copies, copies, float(to[row][c]));
    });
    const Rows<float> sums = rows_in(workspace.floats, tile, layer.channels);
    kernels_.multiply_depthwise(windows, {taps_.data(), stride_}, sums);
    return {sums};
  }

 private:
  const Kernels& kernels_;
  const int64_t stride_;
  Buffer<float> taps_;
};

}  // namespace

std::unique_ptr<CpuCore> direct_core(const Layer& layer, const Tensor& weights, const float* zero_points,
                                     const Kernels& kernels) {
  return std::make_unique<DirectCore>(layer, weights, zero_points, kernels);
}

std::unique_ptr<CpuCore> depthwise_core(const Layer& layer, const uint32_t* weights, const Kernels& kernels) {
  return std::make_unique<DepthwiseCore>(layer, weights, kernels);
}

}  // namespace bnnrt
