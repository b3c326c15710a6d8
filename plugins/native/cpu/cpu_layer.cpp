#include "cpu/cpu_layer.h"

#include <cmath>

namespace bnnrt {
namespace {

constexpr int kMaxZeroPoint = 1024;

const float* zero_points_of(const Tensor& given, int channels) {
  require(given.element == Element::kFloat32 && given.shape == std::vector<int64_t>{channels},
          "the zero points have the wrong type or shape");
  const auto* zeros = static_cast<const float*>(given.data);
  for (int c = 0; c < channels; ++c) require(std::abs(zeros[c]) <= kMaxZeroPoint, "a zero point is out of range");
  return zeros;
}

// Each channel's higher level. From the top digit down, a number drops out at the first in which it is the lower.
inline void keep_higher(const Port& port, uint32_t* own, const uint32_t* other, int64_t pixels) {
  const int words = port.words(), depth = port.depth();
  if (!port.positional()) return void(std::transform(own, own + pixels * depth, other, own, std::bit_or()));
  for (int64_t first = 0; first < pixels * depth; first += depth)
    for (int word = 0; word < words; ++word) {
      uint32_t own_in = ~0u, other_in = ~0u;
      for (int64_t i = first + depth - words + word; i >= first; i -= words) {
        const uint32_t a = own[i] & own_in, b = other[i] & other_in;
        own[i] = a | b, own_in &= a | ~b, other_in &= b | ~a;
      }
    }
}

// Calls work(first, last) for each task's share of `count`. A lone task needs no other thread.
template <class Work>
void in_shares(const ParallelFor& parallel_for, int64_t tasks, int64_t count, Work work) {
  if (tasks == 1) return work(0, count);
  parallel_for(tasks, [&](size_t task) { work(count * task / tasks, count * (task + 1) / tasks); });
}

}  // namespace

struct CpuLayer::Task {
  Workspace core, shortcut, gate;
  Scratch<float> spread, values;
};

CpuLayer::CpuLayer(const Layer& layer, std::vector<Tensor> constants)
    : stride_(round_up(layer.channels, kWidestVector)), pools_(layer.bits && !layer.pool.is_unit()) {
  const int rows = layer.table_rows();
  require(constants.size() == size_t(layer.has_weights() + layer.has_zero_points + (rows > 0)),
          "wrong number of inputs");
  if (layer.shortcut) shortcut_ = pool_core(layer, Pooled::kShortcut, kernels_);
  if (layer.gate) gate_ = pool_core(layer, Pooled::kGate, kernels_);
  if (rows > 0) {
    const Tensor& table = constants.back();
    require(table.element == Element::kFloat32 && table.shape == std::vector<int64_t>{rows, layer.channels},
            "the table has the wrong type or shape");
    arrange_table(layer, static_cast<const float*>(table.data));
    constants.pop_back();
  }
  if (layer.has_weights() && layer.shuffle) phases_ = std::make_unique<CpuLayer>(layer.split().first, constants);
  core_ = make_core(phases_ ? layer.split().second : layer, constants);
}

std::unique_ptr<CpuCore> CpuLayer::make_core(const Layer& layer, const std::vector<Tensor>& constants) const {
  if (layer.core == Core::kPool) return pool_core(layer, Pooled::kInputs, kernels_);
  if (layer.core == Core::kScores) return scores_core(kernels_);
  if (layer.core == Core::kMix) return mix_core(kernels_);
  if (layer.core == Core::kNorm) return norm_core(layer, kernels_);
  if (layer.core == Core::kLineSoftmax) return line_softmax_core(kernels_);
  if (!layer.has_weights()) return softmax_core(layer, kernels_);
  const Tensor& weights = constants[0];
  const bool packed = weights.element == Element::kInt32;
  const int inputs = layer.inputs[0].channels / layer.groups;
  const std::vector<int64_t> shape{layer.channels, layer.window.y.size, layer.window.x.size,
                                   packed ? layer.coding.planes() * ceil_div(inputs, 32) : inputs};
  require(packed || (layer.core == Core::kDirect && weights.element == Element::kFloat32),
          "the weights have the wrong type");
  require(weights.shape == shape, "the weights have the wrong shape");
  const int zeros = layer.core == Core::kDirect ? inputs : 1 + layer.channels;
  const float* zero_points = layer.has_zero_points ? zero_points_of(constants[1], zeros) : nullptr;
  if (layer.core == Core::kDirect) return direct_core(layer, weights, zero_points, kernels_);
  if (layer.is_few_bit()) return few_bit_core(layer, static_cast<const uint32_t*>(weights.data), zero_points, kernels_);
  const auto make = layer.groups > 1 && inputs == 1 ? depthwise_core : binary_core;
  return make(layer, static_cast<const uint32_t*>(weights.data), kernels_);
}

void CpuLayer::arrange_table(const Layer& layer, const float* table) {
  const int channels = layer.channels;
  // Nothing is >= NaN, so the bits beyond the last channel stay zero.
  table_.assign(layer.table_rows() * stride_, std::numeric_limits<float>::quiet_NaN());
  for (int64_t row = 0; row < layer.table_rows(); ++row)
    std::copy_n(table + row * channels, channels, &table_[row * stride_]);
  if (!layer.bits) return;

  for (auto step = layer.steps.begin(); *step != Step::kSign; ++step) table += layer.rows(*step) * channels;
  const float *below = table + layer.bits->thresholds() * channels, *invert = below + channels;
  below_.resize(layer.bits->words());
  invert_.resize(layer.bits->depth());
  for (int c = 0; c < channels; ++c) {
    below_[c / 32] |= uint32_t((below[c] != 0) ^ (!pools_ && invert[c] != 0)) << c % 32;
    for (size_t word = c / 32; word < invert_.size(); word += below_.size())
      invert_[word] |= uint32_t(invert[c] != 0) << c % 32;
  }
}

void CpuLayer::run(const Layer& layer, const std::vector<Tensor>& operands, const std::vector<void*>& results,
                   int64_t batch, const ParallelFor& parallel_for) const {
  if (batch == 0) return;
  if (layer.has_weights() && layer.shuffle) {
    const auto [sums, rest] = layer.split();
    const std::unique_ptr<float[]> phases(new float[batch * sums.values->elements() + kWidestVector]);
    phases_->run(sums, {operands[0]}, {phases.get()}, batch, parallel_for);
    std::vector<Tensor> others = operands;
    others[0].data = phases.get();
    return run(rest, others, results, batch, parallel_for);
  }
  Cost cost = core_->cost(layer);
  cost.cycles += stride_ * (2 + layer.steps.size()) / 12.;
  const Tiling tiling(layer, batch, cost);
  const int64_t unpooled_words = pools_ ? batch * layer.height * layer.width * layer.bits->depth() : 0;
  const std::unique_ptr<uint32_t[]> unpooled(new uint32_t[unpooled_words]);
  uint32_t* const bits = static_cast<uint32_t*>(results.back());
  in_shares(parallel_for, tiling.tasks(), tiling.size(), [&](int64_t first, int64_t last) {
    Task task;
    for (int64_t index = first; index < last; ++index)
      run_tile(layer, operands, results.front(), pools_ ? unpooled.get() : bits, tiling[index], task);
  });
  if (!pools_) return;
  const int64_t lines = batch * layer.bits->height;
  in_shares(parallel_for, std::min(lines, tasks_for(unpooled_words)), lines,
            [&](int64_t first, int64_t last) { pool_bits(layer, unpooled.get(), bits, first, last); });
}

void CpuLayer::run_tile(const Layer& layer, const std::vector<Tensor>& operands, void* values, uint32_t* bits,
                        const Tile& tile, Task& task) const {
  const Sums sums = core_->compute(layer, operands.data(), tile, task.core);
  EpilogueTile work{layer, tile.pixels.count, tile.columns, {table_.data(), stride_}, below_.data(), sums, {}, {}, {}};
  if (shortcut_) work.shortcut = shortcut(layer, operands.back(), tile, task);
  if (gate_) {
    work.gate = gate(layer, operands[layer.inputs.size()], tile, task);
    work.gate_rows = layer.gate->pixels() == 1 ? tile.height * tile.width : 1;
  }
  const bool converts = layer.values && !is_rows(*layer.values);
  if (converts)
    work.values = rows_in(task.values, tile, layer.channels);
  else if (layer.values)
    work.values = {static_cast<float*>(values) + tile.pixels.first * layer.channels, layer.channels};
  if (const auto& port = layer.bits) {
    work.bits = {bits + tile.pixels.first * port->depth(), port->depth()};
    if (tile.columns.last % 32)  // no vector may reach the end of a plane's last word
      for (int plane = 1; plane <= work.rows * port->planes(); ++plane) work.bits.data[plane * port->words() - 1] = 0;
  }
  kernels_.finish(work);
  if (converts) kernels_.write(*layer.values, values, tile.pixels, tile.columns, work.values);
}

Rows<const float> CpuLayer::shortcut(const Layer& layer, const Tensor& tensor, const Tile& tile, Task& task) const {
  const Shortcut& added = *layer.shortcut;
  const int skipped = std::max(0, -added.first), first = added.first + skipped, count = added.count - skipped;
  const Rows<const float> pooled = shortcut_->compute(layer, &tensor, tile, task.shortcut).floats.from(skipped);
  const bool aligned = skipped % kWidestVector == 0;  // or the last vector might reach past the tensor
  if (count == layer.channels && count <= added.port.channels && aligned) return pooled;
  const Rows<float> spread = rows_in(task.spread, tile, layer.channels);  // the other columns stay zero
  for (int row = 0; row < tile.pixels.count; ++row)
    if (added.port.channels == 1)
      std::fill_n(spread[row] + first, count, *pooled[row]);
    else
      for (int done = 0; done < count; done += added.port.channels)
        std::copy_n(pooled[row], std::min(added.port.channels, count - done), spread[row] + first + done);
  return spread;
}

Rows<const float> CpuLayer::gate(const Layer& layer, const Tensor& tensor, const Tile& tile, Task& task) const {
  const Tile samples{tile.image, 0, 0, tile.images, 1, 1, {tile.image, tile.images}, tile.columns};
  return gate_->compute(layer, &tensor, layer.gate->pixels() == 1 ? samples : tile, task.gate).floats;
}

// Down the height first, where a line is one long run of words.
void CpuLayer::pool_bits(const Layer& layer, const uint32_t* unpooled, uint32_t* bits, int64_t first_line,
                         int64_t last_line) const {
  const auto [down, along] = layer.pool;
  const int depth = layer.bits->depth(), height = layer.bits->height, width = layer.bits->width;
  const int64_t length = int64_t(layer.width) * depth;
  std::vector<std::pair<int, int>> taps;
  for (int x = 0; x < width; ++x) taps.emplace_back(along.tap_at(x, 0), along.tap_at(x, layer.width));
  std::vector<uint32_t> any(length);
  bits += first_line * width * depth;
  for (int64_t line = first_line; line < last_line; ++line) {
    const int y = line % height;
    std::fill(any.begin(), any.end(), 0);
    for (int tap = down.tap_at(y, 0), last = down.tap_at(y, layer.height); tap < last; ++tap) {
      const uint32_t* seen = unpooled + (line / height * layer.height + down.input(y, tap)) * length;
      keep_higher(*layer.bits, any.data(), seen, layer.width);
    }
    std::fill_n(bits, width * depth, 0);
    for (int x = 0; x < width; ++x, bits += depth) {
      for (int tap = taps[x].first; tap < taps[x].second; ++tap)
        keep_higher(*layer.bits, bits, &any[along.input(x, tap) * depth], 1);
      for (int word = 0; word < depth; ++word) bits[word] ^= invert_[word];
    }
  }
}

}  // namespace bnnrt
