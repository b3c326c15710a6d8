// Copies and pools, and what is normalised over a pixel's channels.
#include <cmath>

#include "cpu/core.h"

namespace bnnrt {
namespace {

// The place inside the image that a border repeats.
int repeated(Border border, int place, int length) {
  if (border == Border::kReflect) return length - 1 - std::abs(length - 1 - std::abs(place));
  return border == Border::kEdge ? std::clamp(place, 0, length - 1) : (place + length) % length;
}

struct Pooling {
  const Port* ports;
  size_t count;
  Window window;
  Reduce reduce;
};

Pooling pooling_of(const Layer& layer, Pooled pooled) {
  if (pooled == Pooled::kInputs) return {layer.inputs.data(), layer.inputs.size(), layer.window, layer.reduce};
  if (pooled == Pooled::kShortcut) return {&layer.shortcut->port, 1, layer.shortcut->window, layer.shortcut->reduce};
  const Port& gate = *layer.gate;
  const auto along = [&](int own, int wanted) { return Slide{1, own == wanted || gate.pixels() == 1}; };
  return {&gate, 1, {along(gate.height, layer.height), along(gate.width, layer.width)}, Reduce::kMax};
}

class PoolCore : public CpuCore {
 public:
  PoolCore(const Layer& layer, Pooled pooled, const Kernels& kernels) : pooled_(pooled), kernels_(kernels) {
    const Pooling own = pooling_of(layer, pooled);
    for (size_t i = 0; i < own.count; ++i) channels_ += own.ports[i].channels;
    if (pooled != Pooled::kInputs || layer.picks.empty()) return;
    channels_ = layer.picks.size();
    runs_.resize(own.count);
    for (int to = 0; to < channels_; ++to) {
      int input = 0, from = layer.picks[to];
      while (from >= own.ports[input].channels) from -= own.ports[input++].channels;
      if (runs_[input].empty() || !runs_[input].back().extends(from, to)) runs_[input].push_back({from, to});
    }
  }

  Cost cost(const Layer& layer) const override {
    const Pooling own = pooling_of(layer, pooled_);
    const int64_t staged = in_place(own) ? 0 : fresh_pixels(own.window, *own.ports);
    return {double(layer.channels) * own.window.taps() / 8, 4 * (1 + staged) * channels_, false};
  }

  Sums compute(const Layer& layer, const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    const Pooling own = pooling_of(layer, pooled_);
    const float* const tensor = in_place(own) ? static_cast<const float*>(inputs->data) : nullptr;
    const bool shuffles = pooled_ == Pooled::kInputs && layer.shuffle;
    const bool copies = own.window.is_unit() && own.reduce == Reduce::kMax && !shuffles;
    if (copies && tensor) return {{tensor + tile.pixels.first * channels_, channels_}};
    const auto read = [&](Pixels pixels, Rows<float> to) {
      if (!runs_.empty()) return pick(own.ports, inputs, pixels, to, workspace.unpicked);
      for (size_t i = 0; i < own.count; to = to.from(own.ports[i++].channels))
        kernels_.read(own.ports[i], inputs[i].data, pixels, to);
    };
    const Rows<float> rows = rows_in(workspace.floats, tile, shuffles ? layer.channels : channels_);
    if (copies) {
      read(tile.pixels, rows);
    } else if (shuffles) {
      shuffle(layer, tile, rows, workspace.line, read);
    } else if (pooled_ == Pooled::kInputs && layer.border != Border::kConstant) {
      pad(layer, tile, rows, read);
    } else {
      const float padding = own.reduce == Reduce::kMax ? -std::numeric_limits<float>::infinity() : 0;
      const View<float> view{own.window, own.ports->height, own.ports->width, channels_, padding, false, tensor};
      kernels_.pool(workspace.float_stage.windows(view, tile, read), own.reduce, rows);
      if (own.reduce != Reduce::kMax) divide(own, tile, rows);
    }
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

  bool in_place(const Pooling& own) const { return own.count == 1 && is_rows(*own.ports) && runs_.empty(); }

  void pick(const Port* ports, const Tensor* inputs, Pixels pixels, Rows<float> to, Scratch<float>& scratch) const {
    for (size_t i = 0; i < runs_.size(); ++i) {
      const int64_t channels = ports[i].channels;
      const float* from = static_cast<const float*>(inputs[i].data);
      if (ports[i].encoding == Encoding::kFloat32 && ports[i].interleaved()) {
        from += pixels.first * channels;
      } else {
        float* converted = scratch.take(pixels.count * channels);
        kernels_.read(ports[i], inputs[i].data, pixels, {converted, channels});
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
  static void pad(const Layer& layer, const Tile& tile, Rows<float> rows, Read read) {
    const int height = layer.inputs[0].height, width = layer.inputs[0].width;
    for (int line = 0; line < tile.images * tile.height; ++line) {
      const int y = repeated(layer.border, layer.window.y.input(tile.y + line % tile.height, 0), height);
      const int64_t first = ((tile.image + line / tile.height) * height + y) * width;
      for (int x = 0, count; x < tile.width; x += count) {
        const int place = layer.window.x.input(tile.x + x, 0);
        count = place < 0 ? 1 : std::clamp(width - place, 1, tile.width - x);
        read({first + repeated(layer.border, place, width), count}, {rows[line * tile.width + x], rows.stride});
      }
    }
  }

  template <class Read>
  void shuffle(const Layer& layer, const Tile& tile, Rows<float> rows, Scratch<float>& scratch, Read read) const {
    const auto [down, along] = *layer.shuffle;
    const int first = (tile.x + along.before) / along.factor, apart = channels_ == layer.channels ? 0 : layer.channels;
    const int count = (tile.x + tile.width - 1 + along.before) / along.factor + 1 - first;
    const Rows<float> seen{scratch.take(int64_t(count) * channels_), channels_};
    for (int line = 0, row = 0; line < tile.images * tile.height; ++line) {
      const int y = tile.y + line % tile.height + down.before;
      const int64_t from = (tile.image + line / tile.height) * layer.inputs[0].height + y / down.factor;
      if (line % tile.height == 0 || y % down.factor == 0) read({from * layer.inputs[0].width + first, count}, seen);
      const Rows<const float> phases = seen.from(y % down.factor * along.factor * apart);
      for (int x = 0, pixel = 0, phase = (tile.x + along.before) % along.factor; x < tile.width; ++x) {
        std::copy_n(phases[pixel] + phase * apart, layer.channels, rows[row++]);
        if (++phase == along.factor) phase = 0, ++pixel;
      }
    }
  }

  void divide(const Pooling& own, const Tile& tile, Rows<float> sums) const {
    const auto counted = [&](const Slide& slide, int output, int length) {
      return own.reduce == Reduce::kMean ? slide.size : slide.tap_at(output, length) - slide.tap_at(output, 0);
    };
    for_pixels(tile, [&](int, int y, int x) {
      const float taps =
          counted(own.window.y, tile.y + y, own.ports->height) * counted(own.window.x, tile.x + x, own.ports->width);
      for (int c = 0; c < channels_; ++c) sums.data[c] /= taps;
      sums.data += sums.stride;
    });
  }

  const Pooled pooled_;
  const Kernels& kernels_;
  int channels_ = 0;
  std::vector<std::vector<Run>> runs_;  // of each input, if it picks channels
};

// In double precision, so that the CPU and the GPU round to the same floats whatever their exp and order of addition.
class SoftmaxCore final : public PoolCore {
 public:
  using PoolCore::PoolCore;

  Cost cost(const Layer& layer) const override {
    return {PoolCore::cost(layer).cycles + 40. * layer.channels, PoolCore::cost(layer).bytes, false};
  }

  Sums compute(const Layer& layer, const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    const Rows<const float> logits = PoolCore::compute(layer, inputs, tile, workspace).floats;
    const Rows<float> rows = rows_in(workspace.floats, tile, layer.channels);  // the same ones, or unused so far
    for (int row = 0; row < tile.pixels.count; ++row) {
      const float* v = logits[row];
      const double top = *std::max_element(v, v + layer.channels);
      double total = 0;
      for (int c = 0; c < layer.channels; ++c) total += std::exp(v[c] - top);
      const double log_total = std::log(total);
      for (int c = 0; c < layer.channels; ++c)
        rows[row][c] = layer.core == Core::kLogSoftmax ? v[c] - top - log_total : std::exp(v[c] - top - log_total);
    }
    return {rows};
  }
};

class NormCore final : public PoolCore {
 public:
  using PoolCore::PoolCore;

  Cost cost(const Layer& layer) const override {
    return {30. + layer.channels / 2, PoolCore::cost(layer).bytes, false};
  }

  Sums compute(const Layer& layer, const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    const Rows<const float> given = PoolCore::compute(layer, inputs, tile, workspace).floats;
    const Rows<float> rows = rows_in(workspace.floats, tile, layer.channels);
    const int channels = layer.channels;
    for (int row = 0; row < tile.pixels.count; ++row) {
      const float* v = given[row];
      const float mean = layer.centres ? mean_of(v, channels, [](float x) { return x; }) : 0;
      const float variance = mean_of(v, channels, [=](float x) { return (x - mean) * (x - mean); });
      const float scale = 1 / std::sqrt(variance + layer.epsilon);
      std::transform(v, v + channels, rows[row], [=](float x) { return (x - mean) * scale; });
    }
    return {rows};
  }

 private:
  template <class Term>
  static float mean_of(const float* v, int count, Term term) {
    float sums[kWidestVector] = {};
    int c = 0;
    for (; c + kWidestVector <= count; c += kWidestVector)
      for (int lane = 0; lane < kWidestVector; ++lane) sums[lane] += term(v[c + lane]);
    for (; c < count; ++c) sums[c % kWidestVector] += term(v[c]);
    for (int half = kWidestVector / 2; half > 0; half /= 2)
      for (int lane = 0; lane < half; ++lane) sums[lane] += sums[half + lane];
    return sums[0] / count;
  }
};

}  // namespace

std::unique_ptr<CpuCore> pool_core(const Layer& layer, Pooled pooled, const Kernels& kernels) {
  return std::make_unique<PoolCore>(layer, pooled, kernels);
}

std::unique_ptr<CpuCore> softmax_core(const Layer& layer, const Kernels& kernels) {
  return std::make_unique<SoftmaxCore>(layer, Pooled::kInputs, kernels);
}

std::unique_ptr<CpuCore> norm_core(const Layer& layer, const Kernels& kernels) {
  return std::make_unique<NormCore>(layer, Pooled::kInputs, kernels);
}

}  // namespace bnnrt
