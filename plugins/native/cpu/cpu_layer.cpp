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

// Calls work(first, last) for each task's share of `count`. A lone task needs no other thread.
template <class Work>
void in_shares(const ParallelFor& parallel_for, int64_t tasks, int64_t count, Work work) {
  if (tasks == 1) return work(0, count);
  parallel_for(tasks, [&](size_t task) { work(count * task / tasks, count * (task + 1) / tasks); });
}

}  // namespace

struct CpuLayer::Task {
  Workspace core, shortcut;
  Scratch<float> spread, values;
};

CpuLayer::CpuLayer(Layer layer, const std::vector<Tensor>& constants) : layer_(std::move(layer)) {
  const int rows = layer_.table_rows();
  require(constants.size() == size_t(layer_.has_weights() + layer_.has_zero_points() + (rows > 0)),
          "wrong number of inputs");
  core_ = make_core(constants);
  if (const auto& added = layer_.shortcut) shortcut_ = pool_core({added->port}, added->window, added->reduce, kernels_);
  if (rows > 0) {
    const Tensor& table = constants.back();
    require(table.element == Element::kFloat32 && table.shape == std::vector<int64_t>{rows, layer_.channels},
            "the table has the wrong type or shape");
    arrange_table(static_cast<const float*>(table.data));
  }
}

std::unique_ptr<CpuCore> CpuLayer::make_core(const std::vector<Tensor>& constants) const {
  if (layer_.core == Core::kPool) return pool_core(layer_.inputs, layer_.window, layer_.reduce, kernels_);
  if (!layer_.has_weights()) return softmax_core(layer_, kernels_);
  const Tensor& weights = constants[0];
  const bool packed = weights.element == Element::kInt32;
  const int inputs = layer_.inputs[0].channels / layer_.groups;
  const std::vector<int64_t> shape{layer_.channels, layer_.window.y.size, layer_.window.x.size,
                                   packed ? ceil_div(inputs, 32) : inputs};
  require(packed || (layer_.core == Core::kDirect && weights.element == Element::kFloat32),
          "the weights have the wrong type");
  require(weights.shape == shape, "the weights have the wrong shape");
  if (layer_.core == Core::kDirect)
    return direct_core(layer_, weights, layer_.has_zero_points() ? zero_points_of(constants[1], inputs) : nullptr,
                       kernels_);
  const auto make = layer_.groups > 1 && inputs == 1 ? depthwise_core : binary_core;
  return make(layer_, static_cast<const uint32_t*>(weights.data), kernels_);
}

void CpuLayer::arrange_table(const float* table) {
  const int channels = layer_.channels;
  // Nothing is >= NaN, so the bits beyond the last channel stay zero.
  table_.assign(layer_.table_rows() * stride_, std::numeric_limits<float>::quiet_NaN());
  for (int64_t row = 0; row < layer_.table_rows(); ++row)
    std::copy_n(table + row * channels, channels, &table_[row * stride_]);
  if (!layer_.bits) return;

  for (auto step = layer_.steps.begin(); *step != Step::kSign; ++step) table += layer_.rows(*step) * channels;
  const float *below = table + layer_.bits->planes() * channels, *invert = below + channels;
  below_.resize(layer_.bits->words());
  invert_.resize(layer_.bits->depth());
  for (int c = 0; c < channels; ++c) {
    below_[c / 32] |= uint32_t((below[c] != 0) ^ (!pools_ && invert[c] != 0)) << c % 32;
    for (size_t word = c / 32; word < invert_.size(); word += below_.size())
      invert_[word] |= uint32_t(invert[c] != 0) << c % 32;
  }
}

void CpuLayer::run(const std::vector<Tensor>& operands, const std::vector<void*>& results, int64_t batch,
                   const ParallelFor& parallel_for) const {
  if (batch == 0) return;
  Cost cost = core_->cost();
  cost.cycles += stride_ * (2 + layer_.steps.size()) / 12.;
  const Tiling tiling(layer_, batch, cost);
  const int64_t unpooled_words = pools_ ? batch * layer_.height * layer_.width * layer_.bits->depth() : 0;
  const std::unique_ptr<uint32_t[]> unpooled(new uint32_t[unpooled_words]);
  uint32_t* const bits = static_cast<uint32_t*>(results.back());
  in_shares(parallel_for, tiling.tasks(), tiling.size(), [&](int64_t first, int64_t last) {
    Task task;
    for (int64_t index = first; index < last; ++index)
      run_tile(operands, results.front(), pools_ ? unpooled.get() : bits, tiling[index], task);
  });
  if (!pools_) return;
  const int64_t lines = batch * layer_.bits->height;
  in_shares(parallel_for, std::min(lines, tasks_for(unpooled_words)), lines,
            [&](int64_t first, int64_t last) { pool_bits(unpooled.get(), bits, first, last); });
}

void CpuLayer::run_tile(const std::vector<Tensor>& operands, void* values, uint32_t* bits, const Tile& tile,
                        Task& task) const {
  const Sums sums = core_->compute(operands.data(), tile, task.core);
  EpilogueTile work{layer_, tile.pixels.count, tile.columns, {table_.data(), stride_}, below_.data(), sums, {}, {}, {}};
  if (shortcut_) work.shortcut = shortcut(operands.back(), tile, task);
  const bool converts = layer_.values && !is_rows(*layer_.values);
  if (converts)
    work.values = rows_in(task.values, tile, layer_.channels);
  else if (layer_.values)
    work.values = {static_cast<float*>(values) + tile.pixels.first * layer_.channels, layer_.channels};
  if (const auto& port = layer_.bits) {
    work.bits = {bits + tile.pixels.first * port->depth(), port->depth()};
    if (tile.columns.last % 32)  // no vector may reach the end of a plane's last word
      for (int plane = 1; plane <= work.rows * port->planes(); ++plane) work.bits.data[plane * port->words() - 1] = 0;
  }
  kernels_.finish(work);
  if (converts) kernels_.write(*layer_.values, values, tile.pixels, tile.columns, work.values);
}

Rows<const float> CpuLayer::shortcut(const Tensor& tensor, const Tile& tile, Task& task) const {
  const Shortcut& added = *layer_.shortcut;
  const Rows<const float> pooled = shortcut_->compute(&tensor, tile, task.shortcut).floats;
  if (added.count == layer_.channels && added.count <= added.port.channels) return pooled;
  const Rows<float> spread = rows_in(task.spread, tile, layer_.channels);  // the other columns stay zero
  for (int row = 0; row < tile.pixels.count; ++row)
    for (int done = 0; done < added.count; done += added.port.channels)
      std::copy_n(pooled[row], std::min(added.port.channels, added.count - done), spread[row] + added.first + done);
  return spread;
}

// Down the height first, where a line is one long run of words.
void CpuLayer::pool_bits(const uint32_t* unpooled, uint32_t* bits, int64_t first_line, int64_t last_line) const {
  const auto [down, along] = layer_.pool;
  const int depth = layer_.bits->depth(), height = layer_.bits->height, width = layer_.bits->width;
  const int64_t length = int64_t(layer_.width) * depth;
  std::vector<std::pair<int, int>> taps;
  for (int x = 0; x < width; ++x) taps.emplace_back(along.tap_at(x, 0), along.tap_at(x, layer_.width));
  std::vector<uint32_t> any(length);
  bits += first_line * width * depth;
  for (int64_t line = first_line; line < last_line; ++line) {
    const int y = line % height;
    std::fill(any.begin(), any.end(), 0);
    for (int tap = down.tap_at(y, 0), last = down.tap_at(y, layer_.height); tap < last; ++tap) {
      const uint32_t* seen = unpooled + (line / height * layer_.height + down.input(y, tap)) * length;
      std::transform(any.begin(), any.end(), seen, any.begin(), std::bit_or());
    }
    for (int x = 0; x < width; ++x)
      for (int word = 0; word < depth; ++word) {
        uint32_t set = 0;
        for (int tap = taps[x].first; tap < taps[x].second; ++tap) set |= any[along.input(x, tap) * depth + word];
        *bits++ = set ^ invert_[word];
      }
  }
}

}  // namespace bnnrt
