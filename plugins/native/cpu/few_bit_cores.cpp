// Binary layers of several planes, or with zero points. With a the input less its lowest level, and w a weight,
//   sum = (M - filter's zero point * P) + T,   M = sum(a w),   P = sum(a),
// over the taps inside the image, where T depends only on the channel and the border class.
//
// A weight is its middle level plus a sum of signs, one for each plane, and a plane p of the input times such signs,
// whose bits are q, sums to pop(q) - pop(p ^ q). So each pair of planes is one count of the bits that differ.
#include "cpu/bits.h"
#include "cpu/core.h"

namespace bnnrt {
namespace {

// Not every CPU has an instruction for it.
int population(uint64_t x) {
  x -= x >> 1 & 0x5555555555555555;
  x = (x & 0x3333333333333333) + (x >> 2 & 0x3333333333333333);
  return ((x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56;
}

// It may read seven bytes after them.
int population(const uint8_t* bytes, int count) {
  int total = 0;
  for (uint64_t word; count > 0; count -= 8, bytes += 8) {
    std::memcpy(&word, bytes, sizeof word);
    total += population(count < 8 ? word << (64 - 8 * count) : word);
  }
  return total;
}

class FewBitCore : public CpuCore {
 protected:
  FewBitCore(const Layer& layer, const uint32_t* weights, const float* zero_points, const Kernels& kernels)
      : input_(layer.inputs[0]),
        coding_(layer.coding),
        kernels_(kernels),
        inputs_(input_.channels / layer.groups),
        words_(ceil_div(inputs_, 32)),
        taps_(layer.window.taps()),
        stride_(round_up(layer.channels, kWidestVector) + kWidestVector),
        borders_(layer),
        zero_points_(stride_),
        offsets_(borders_.count() * stride_) {
    if (zero_points) std::copy_n(zero_points + 1, layer.channels, zero_points_.begin());
    for (int channel = 0; channel < layer.channels; ++channel)
      tabulate(layer, weights, channel, zero_points ? *zero_points : 0);
  }

  const uint32_t* plane_of(const uint32_t* weights, int64_t channel, int tap, int plane) const {
    return weights + ((channel * taps_ + tap) * coding_.planes() + plane) * words_;
  }

  // Of one tap's weights.
  int total_of(const uint32_t* weights, int channel, int tap) const {
    int total = coding_.low() * inputs_;
    for (int plane = 0; plane < coding_.planes(); ++plane)
      for (int first = 0; first < inputs_; first += 32) {
        const uint32_t word = plane_of(weights, channel, tap, plane)[first / 32] << std::max(0, first + 32 - inputs_);
        total += coding_.gain() * population(word) << coding_.exponent(plane);
      }
    return total;
  }

  // Calls visit(row, T) for each of the tile's pixels.
  template <class Visit>
  void for_rows(const Layer& layer, const Tile& tile, Visit visit) const {
    borders_.for_rows(layer, tile, [&](int row, int64_t own) { visit(row, &offsets_[own * stride_]); });
  }

  const Port input_;  // but for its sizes
  const Coding coding_;
  const Kernels& kernels_;
  const int inputs_, words_, taps_;  // of a group's filter
  const int64_t stride_;
  const BorderClasses borders_;
  Buffer<float> zero_points_, offsets_;  // [stride], and [border class][stride]

 private:
  void tabulate(const Layer& layer, const uint32_t* weights, int channel, double input_zero) {
    TapSums sums(layer.window, [&](int tap) { return total_of(weights, channel, tap); });
    const double zero = zero_points_[channel];
    int64_t place = channel;
    for (const auto& lines : borders_.down.taps)
      for (const auto& columns : borders_.along.taps) {
        const int inside = sums.within(lines, columns);
        const int count = inputs_ * (lines.second - lines.first) * (columns.second - columns.first);
        offsets_[place] = (input_.low() - input_zero) * (inside - count * zero) +
                          layer.pad_value * (sums.all() - inside - (inputs_ * taps_ - count) * zero);
        place += stride_;
      }
  }
};

class PlanesCore final : public FewBitCore {
 public:
  PlanesCore(const Layer& layer, const uint32_t* weights, const float* zero_points, const Kernels& kernels)
      : FewBitCore(layer, weights, zero_points, kernels),
        outputs_(layer.channels / layer.groups),
        bytes_(ceil_div(inputs_, 8)),
        bases_(stride_) {
    const Coding& coding = layer.coding;
    std::vector<uint8_t> filters(int64_t(outputs_) * taps_ * bytes_ + 3);
    for (int i = 0; i < layer.groups * coding.planes(); ++i) {
      const int first = i / coding.planes() * outputs_;
      for (int64_t k = 0; k < int64_t(outputs_) * taps_; ++k)
        copy_bits(plane_of(weights, first + k / taps_, k % taps_, i % coding.planes()), 0, inputs_,
                  &filters[k * bytes_]);
      filters_.push_back(kernels.arrange(filters.data(), outputs_, taps_ * bytes_));
    }
    for (int channel = 0; channel < layer.channels; ++channel)
      for (int tap = 0; tap < taps_; ++tap)
        bases_[channel] +=
            input_.thresholds() * (total_of(weights, channel, tap) - coding.low() * inputs_) / coding.gain();
    needs_inputs_ = middle() || std::any_of(zero_points_.begin(), zero_points_.end(), [](float z) { return z != 0; });
  }

  Cost cost(const Layer& layer) const override {
    const int64_t depth = int64_t(taps_) * bytes_, pairs = input_.planes() * layer.coding.planes();
    return {layer.groups * pairs * (10 + round_up(outputs_, 32) * (depth + 4) / 32.),
            4 * (1 + pairs) * stride_ + 2 * depth, layer.groups == 1};
  }

  Sums compute(const Layer& layer, const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    const Coding& coding = layer.coding;
    const int64_t rows = round_up(tile.pixels.count, kRowUnit), width = round_up(outputs_, 32);
    const int pairs = input_.planes() * coding.planes();
    int32_t *const counts = workspace.counts.take(rows * (pairs * width + 1)), *const ones =
                                                                                   counts + rows * pairs * width;
    const Rows<float> sums = rows_in(workspace.floats, tile, stride_);  // a group writes over the one before's spare
    const Columns columns = layer.groups == 1 ? tile.columns : Columns{0, outputs_};
    const View<uint8_t> view{layer.window, layer.inputs[0].height, layer.inputs[0].width, bytes_, 0, true};
    PlaneCounts work{pairs, rows * width, {}, input_.gain() * coding.gain(), columns};
    for (int group = 0; group < layer.groups; ++group) {
      std::fill_n(ones, rows, 0);
      for (int plane = 0; plane < input_.planes(); ++plane) {
        const Windows<uint8_t> windows = workspace.bit_stage.windows(view, tile, [&](Pixels pixels, Rows<uint8_t> to) {
          const uint32_t* from = static_cast<const uint32_t*>(inputs->data) + plane * input_.words();
          for (int row = 0; row < pixels.count; ++row)
            copy_bits(from + (pixels.first + row) * input_.depth(), group * inputs_, inputs_, to[row]);
        });
        for (int other = 0, pair = plane * coding.planes(); other < coding.planes(); ++other, ++pair) {
          work.exponents[pair] = input_.exponent(plane) + coding.exponent(other);
          kernels_.count(windows, filters_[group * coding.planes() + other].data(), columns,
                         {counts + pair * work.apart, width}, workspace.patches);
        }
        for (int row = 0; needs_inputs_ && row < windows.rows; ++row)
          for (int line = 0; line < windows.line_count; ++line)
            ones[row] += population(windows.image + windows.origins[row] + windows.lines[line], windows.length)
                         << input_.exponent(plane);
      }
      const int first = group * outputs_;
      for_rows(layer, tile, [&](int row, const float* offsets) {
        const int total = input_.gain() * ones[row];
        kernels_.combine(work, {counts + row * width, &bases_[first], middle() * total, float(total),
                                &zero_points_[first], offsets + first, sums[row] + first});
      });
    }
    return {sums};
  }

 private:
  // Twice the weights' middle level.
  int middle() const { return 2 * coding_.low() + coding_.gain() * coding_.thresholds(); }

  const int outputs_, bytes_;             // of one group, and of one plane of its pixel
  std::vector<Buffer<uint8_t>> filters_;  // [group][plane]
  Buffer<int32_t> bases_;                 // the pop(q) of all pairs
  bool needs_inputs_;
};

// With one input channel a group, there are no bits to count side by side. Floats hold both sums exactly.
class DepthwisePlanesCore final : public FewBitCore {
 public:
  DepthwisePlanesCore(const Layer& layer, const uint32_t* weights, const float* zero_points, const Kernels& kernels)
      : FewBitCore(layer, weights, zero_points, kernels), weights_(taps_ * stride_) {
    for (int channel = 0; channel < layer.channels; ++channel)
      for (int tap = 0; tap < taps_; ++tap) weights_[tap * stride_ + channel] = total_of(weights, channel, tap);
  }

  Cost cost(const Layer& layer) const override {
    return {stride_ * (2 * taps_ + 8) / 12., 4 * stride_ * (2 + fresh_pixels(layer.window, layer.inputs[0])), false};
  }

  Sums compute(const Layer& layer, const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    const int channels = layer.channels, copies = channels / input_.channels;
    const View<float> view{layer.window, layer.inputs[0].height, layer.inputs[0].width, channels, 0, false};
    const Windows<float> windows = workspace.float_stage.windows(view, tile, [&](Pixels pixels, Rows<float> to) {
      kernels_.read(layer.inputs[0], inputs->data, pixels, to);
      for (int row = 0; row < pixels.count && copies > 1; ++row)
        for (int c = input_.channels; c--;) std::fill_n(to[row] + c * copies, copies, float(to[row][c]));
      std::for_each(to[0], to[pixels.count], [low = float(input_.low())](float& level) { level -= low; });
    });
    const Rows<float> sums = rows_in(workspace.floats, tile, 2 * stride_), totals = sums.from(stride_);
    kernels_.multiply_depthwise(windows, {weights_.data(), stride_}, sums);
    kernels_.pool(windows, Reduce::kMean, totals);
    for_rows(layer, tile, [&](int row, const float* offsets) {
      for (int c = 0; c < channels; ++c) sums[row][c] = sums[row][c] - zero_points_[c] * totals[row][c] + offsets[c];
    });
    return {sums};
  }

 private:
  Buffer<float> weights_;  // [tap][stride]
};

}  // namespace

std::unique_ptr<CpuCore> few_bit_core(const Layer& layer, const uint32_t* weights, const float* zero_points,
                                      const Kernels& kernels) {
  if (layer.groups > 1 && layer.groups == layer.inputs[0].channels)
    return std::make_unique<DepthwisePlanesCore>(layer, weights, zero_points, kernels);
  return std::make_unique<PlanesCore>(layer, weights, zero_points, kernels);
}

}  // namespace bnnrt
