// Copies, pools and softmax.
#include <cmath>

#include "cpu/core.h"

namespace bnnrt {
namespace {

class PoolCore : public CpuCore {
 public:
  PoolCore(std::vector<Port> inputs, const Window& window, Reduce reduce, const Kernels& kernels)
      : ports_(std::move(inputs)), window_(window), reduce_(reduce), kernels_(kernels) {
    for (const Port& port : ports_) channels_ += port.channels;
  }

  Cost cost() const override {
    const int64_t staged = in_place() ? 0 : fresh_pixels(window_, ports_[0]);
    return {double(channels_) * window_.taps() / 8, 4 * (1 + staged) * channels_, false};
  }

  Sums compute(const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    const float* const tensor = in_place() ? static_cast<const float*>(inputs->data) : nullptr;
    const bool copies = window_.is_unit() && reduce_ == Reduce::kMax;
    if (copies && tensor) return {{tensor + tile.pixels.first * channels_, channels_}};
    const auto read = [&](Pixels pixels, Rows<float> to) {
      for (size_t i = 0; i < ports_.size(); to = to.from(ports_[i++].channels))
        kernels_.read(ports_[i], inputs[i].data, pixels, to);
    };
    const Rows<float> rows = rows_in(workspace.floats, tile, channels_);
    if (copies) {
      read(tile.pixels, rows);
      return {rows};
    }
    const float padding = reduce_ == Reduce::kMax ? -std::numeric_limits<float>::infinity() : 0;
    const View<float> view{window_, ports_[0].height, ports_[0].width, channels_, padding, false, tensor};
    kernels_.pool(workspace.float_stage.windows(view, tile, read), reduce_, rows);
    if (reduce_ != Reduce::kMax) divide(tile, rows);
    return {rows};
  }

 private:
  bool in_place() const { return ports_.size() == 1 && is_rows(ports_[0]); }

  void divide(const Tile& tile, Rows<float> sums) const {
    const auto counted = [&](const Slide& slide, int output, int length) {
      return reduce_ == Reduce::kMean ? slide.size : slide.tap_at(output, length) - slide.tap_at(output, 0);
    };
    for_pixels(tile, [&](int, int y, int x) {
      const float taps =
          counted(window_.y, tile.y + y, ports_[0].height) * counted(window_.x, tile.x + x, ports_[0].width);
      for (int c = 0; c < channels_; ++c) sums.data[c] /= taps;
      sums.data += sums.stride;
    });
  }

  const std::vector<Port> ports_;
  const Window window_;
  const Reduce reduce_;
  const Kernels& kernels_;
  int channels_ = 0;
};

// In double precision, so that the CPU and the GPU round to the same floats whatever their exp and order of addition.
class SoftmaxCore final : public PoolCore {
 public:
  SoftmaxCore(const Layer& layer, const Kernels& kernels)
      : PoolCore(layer.inputs, layer.window, layer.reduce, kernels), layer_(layer) {}

  Cost cost() const override {
    return {PoolCore::cost().cycles + 40. * layer_.channels, PoolCore::cost().bytes, false};
  }

  Sums compute(const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    const Rows<const float> logits = PoolCore::compute(inputs, tile, workspace).floats;
    const Rows<float> rows = rows_in(workspace.floats, tile, layer_.channels);  // the same ones, or unused so far
    for (int row = 0; row < tile.pixels.count; ++row) {
      const float* v = logits[row];
      const double top = *std::max_element(v, v + layer_.channels);
      double total = 0;
      for (int c = 0; c < layer_.channels; ++c) total += std::exp(v[c] - top);
      const double log_total = std::log(total);
      for (int c = 0; c < layer_.channels; ++c)
        rows[row][c] = layer_.core == Core::kLogSoftmax ? v[c] - top - log_total : std::exp(v[c] - top - log_total);
    }
    return {rows};
  }

 private:
  const Layer& layer_;
};

}  // namespace

std::unique_ptr<CpuCore> pool_core(std::vector<Port> inputs, const Window& window, Reduce reduce,
                                   const Kernels& kernels) {
  return std::make_unique<PoolCore>(std::move(inputs), window, reduce, kernels);
}

std::unique_ptr<CpuCore> softmax_core(const Layer& layer, const Kernels& kernels) {
  return std::make_unique<SoftmaxCore>(layer, kernels);
}

}  // namespace bnnrt
