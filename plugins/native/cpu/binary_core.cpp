// With activation bits p and weight signs w, whose bits are q, sum(p w) = pop(q) - pop(p ^ q). A packed value is
// low + gain * p, summed over its planes, and taps outside the image read zero bits. So
//   sum = gain * (planes * pop(q) - pop(p ^ q)) + low * sum(w) + (pad_value - low) * sum(w outside the image),
// where all but the count pop(p ^ q) depends only on the channel and on the border class.
//
// Each group is a product of its own, and a pixel of it is staged in whole bytes, so narrow layers count few spare
// bits.
#include <bitset>

#include "cpu/bits.h"
#include "cpu/core.h"

namespace bnnrt {
namespace {

class BinaryCore final : public CpuCore {
 public:
  BinaryCore(const Layer& layer, const uint32_t* weights, const Kernels& kernels)
      : input_(layer.inputs[0]),
        kernels_(kernels),
        inputs_(input_.channels / layer.groups),
        outputs_(layer.channels / layer.groups),
        bytes_(ceil_div(inputs_, 8)),
        borders_(layer),
        stride_(round_up(layer.channels, kWidestVector)) {
    const int taps = layer.window.taps(), words = ceil_div(inputs_, 32), depth = taps * input_.planes() * bytes_;
    std::vector<int> ones;  // [channel][tap]
    std::vector<uint8_t> filters(int64_t(outputs_) * depth + 3);
    for (int group = 0; group < layer.groups; ++group) {
      uint8_t* next = filters.data();
      for (int64_t i = 0; i < int64_t(outputs_) * taps; ++i, weights += words) {
        for (int plane = 0; plane < input_.planes(); ++plane, next += bytes_) copy_bits(weights, 0, inputs_, next);
        ones.push_back(0);
        for (int k = 0; k < bytes_; ++k) ones.back() += std::bitset<8>(next[k - bytes_]).count();
      }
      filters_.push_back(kernels.arrange(filters.data(), outputs_, depth));
    }
    offsets_.resize(borders_.count() * stride_);
    for (int channel = 0; channel < layer.channels; ++channel) tabulate(layer, channel, &ones[int64_t(channel) * taps]);
  }

  Cost cost(const Layer& layer) const override {
    const int64_t depth = int64_t(layer.window.taps()) * input_.planes() * bytes_;
    return {layer.groups * (10 + round_up(outputs_, 32) * depth / 32.), 4 * stride_ + 2 * depth, layer.groups == 1};
  }

  Sums compute(const Layer& layer, const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    // A group counts whole words of columns, and the next one writes over those that were not its own.
    const Rows<int32_t> counts = rows_in(workspace.counts, tile, layer.channels - outputs_ + round_up(outputs_, 32));
    const View<uint8_t> view{layer.window, layer.inputs[0].height, layer.inputs[0].width, input_.planes() * bytes_, 0,
                             true};
    for (int group = 0; group < layer.groups; ++group) {
      const Windows<uint8_t> windows = workspace.bit_stage.windows(view, tile, [&](Pixels pixels, Rows<uint8_t> to) {
        read(static_cast<const uint32_t*>(inputs->data), group, pixels, to.data);
      });
      const Columns columns = layer.groups == 1 ? tile.columns : Columns{0, outputs_};
      kernels_.count(windows, filters_[group].data(), columns, counts.from(group * outputs_), workspace.patches);
    }
    const int32_t** const offsets = workspace.offsets.take(tile.pixels.count);
    borders_.for_rows(layer, tile, [&](int row, int64_t own) { offsets[row] = &offsets_[own * stride_]; });
    return {{}, counts, offsets, input_.gain() / 2};
  }

 private:
  void read(const uint32_t* tensor, int group, Pixels pixels, uint8_t* to) const {
    const int words = input_.words(), inputs = inputs_, bytes = bytes_, planes = pixels.count * input_.planes();
    tensor += pixels.first * input_.depth();
    if (inputs == 32 * words) return void(std::memcpy(to, tensor, int64_t(planes) * bytes));
    for (int plane = 0; plane < planes; ++plane, tensor += words, to += bytes)
      copy_bits(tensor, group * inputs, inputs, to);
  }

  void tabulate(const Layer& layer, int channel, const int* ones) {
    const TapSums sums(layer.window, [&](int tap) { return 2 * ones[tap] - inputs_; });
    const int all = sums.all(), population = (all + inputs_ * layer.window.taps()) / 2;
    int64_t place = channel;
    for (const auto& lines : borders_.down.taps)
      for (const auto& columns : borders_.along.taps) {
        const int outside = all - sums.within(lines, columns);
        offsets_[place] = input_.gain() * input_.planes() * population + input_.low() * all +
                          (layer.pad_value - input_.low()) * outside;
        place += stride_;
      }
  }

  const Port input_;  // but for its sizes
  const Kernels& kernels_;
  const int inputs_, outputs_, bytes_;  // of one group, and the bytes of one plane of its pixel
  const BorderClasses borders_;
  const int64_t stride_;
  std::vector<Buffer<uint8_t>> filters_;  // of each group
  Buffer<int32_t> offsets_;               // [border class][stride]
};

}  // namespace

std::unique_ptr<CpuCore> binary_core(const Layer& layer, const uint32_t* weights, const Kernels& kernels) {
  return std::make_unique<BinaryCore>(layer, weights, kernels);
}

}  // namespace bnnrt
