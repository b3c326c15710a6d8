// Copies, pools and softmax.
#include <cmath>

#include "cpu/core.h"

namespace bnnrt {
namespace {

// The place inside the image that a border repeats.
int repeated(Border border, int place, int length) {
  if (border == Border::kReflect) return length - 1 - std::abs(length - 1 - std::abs(place));
  return border == Border::kEdge ? std::clamp(place, 0, length - 1) : (place + length) % length;
}

class PoolCore : public CpuCore {
 public:
  PoolCore(std::vector<Port> inputs, const Window& window, Reduce reduce, const Kernels& kernels,
           const std::vector<int>& picks = {}, Border border = Border::kConstant)
      : ports_(std::move(inputs)), window_(window), reduce_(reduce), border_(border), kernels_(kernels) {
    for (const Port& port : ports_) channels_ += port.channels;
    if (picks.empty()) return;
    channels_ = picks.size();
    runs_.resize(ports_.size());
    for (int to = 0; to < channels_; ++to) {
      int input = 0, from = picks[to];
      while (from >= ports_[input].channels) from -= ports_[input++].channels;
      if (runs_[input].empty() || !runs_[input].back().extends(from, to)) runs_[input].push_back({from, to});
    }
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
      if (!runs_.empty()) return pick(inputs, pixels, to, workspace.unpicked);
      for (size_t i = 0; i < ports_.size(); to = to.from(ports_[i++].channels))
        kernels_.read(ports_[i], inputs[i].data, pixels, to);
    };
    const Rows<float> rows = rows_in(workspace.floats, tile, channels_);
    if (copies) {
      read(tile.pixels, rows);
      return {rows};
    }
    if (border_ != Border::kConstant) {
      pad(tile, rows, read);
      return {rows};
    }
    const float padding = reduce_ == Reduce::kMax ? -std::numeric_limits<float>::infinity() : 0;
    const View<float> view{window_, ports_[0].height, ports_[0].width, channels_, padding, false, tensor};
    kernels_.pool(workspace.float_stage.windows(view, tile, read), reduce_, rows);
    if (reduce_ != Reduce::kMax) divide(tile, rows);
    return {rows};
  }

 private:
  // Evenly spaced channels of one input, and their evenly spaced places.
  struct Run {
    int from, to, count = 1, from_step = 0, to_step = 0;

    bool extends(int next_from, int next_to) {
      if (count == 1) from_step = next_from - from, to_step = next_to - to;
      return next_from == from + count * from_step && next_to == to + count * to_step && ++count;
    }
  };

  bool in_place() const { return ports_.size() == 1 && is_rows(ports_[0]) && runs_.empty(); }

  void pick(const Tensor* inputs, Pixels pixels, Rows<float> to, Scratch<float>& scratch) const {
    for (size_t i = 0; i < ports_.size(); ++i) {
      const int64_t channels = ports_[i].channels;
      const float* from = static_cast<const float*>(inputs[i].data);
      if (ports_[i].encoding == Encoding::kFloat32 && ports_[i].interleaved()) {
        from += pixels.first * channels;
      } else {
        float* converted = scratch.take(pixels.count * channels);
        kernels_.read(ports_[i], inputs[i].data, pixels, {converted, channels});
        from = converted;
      }
      for (int row = 0; row < pixels.count; ++row, from += channels)
        for (const Run run : runs_[i])
          if (run.from_step == 1 && run.to_step == 1)
            std::copy_n(from + run.from, run.count, to[row] + run.to);
          else
            for (int k = 0; k < run.count; ++k) to[row][run.to + k * run.to_step] = from[run.from + k * run.from_step];
    }
  }

  // What lies inside the image is read a line at a time.
  template <class Read>
  void pad(const Tile& tile, Rows<float> rows, Read read) const {
    const int height = ports_[0].height, width = ports_[0].width;
    for (int line = 0; line < tile.images * tile.height; ++line) {
      const int y = repeated(border_, window_.y.input(tile.y + line % tile.height, 0), height);
      const int64_t first = ((tile.image + line / tile.height) * height + y) * width;
      for (int x = 0, count; x < tile.width; x += count) {
        const int place = window_.x.input(tile.x + x, 0);
        count = place < 0 ? 1 : std::clamp(width - place, 1, tile.width - x);
        read({first + repeated(border_, place, width), count}, {rows[line * tile.width + x], rows.stride});
      }
    }
  }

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
  const Border border_;
  const Kernels& kernels_;
  int channels_ = 0;
  std::vector<std::vector<Run>> runs_;  // of each input, if it picks channels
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

std::unique_ptr<CpuCore> pool_core(const Layer& layer, const Kernels& kernels) {
  return std::make_unique<PoolCore>(layer.inputs, layer.window, layer.reduce, kernels, layer.picks, layer.border);
}

std::unique_ptr<CpuCore> softmax_core(const Layer& layer, const Kernels& kernels) {
  return std::make_unique<SoftmaxCore>(layer, kernels);
}

}  // namespace bnnrt
