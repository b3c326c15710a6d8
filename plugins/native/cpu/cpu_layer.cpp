// A layer runs as a matrix product of gathered patches and panels of filters, a few output pixels at a time, and each
// pixel's channels then go through the epilogue while they are in the cache.
//
// With activation bits p and weight signs w (bits q), a packed value is low + gain * p, so
//   sum = gain * sum(p w) + low * sum(w inside the image) + pad_value * sum(w outside it),
// where taps outside read zero bits. With one group, sum(p w) = 2 pop(p & q) - pop(p). With several, a filter is
// zero beyond its group, and sum(p w) = pop(p & plus) + pop(~p & minus) - pop(minus) over a patch twice as deep.
#include "cpu/cpu_layer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>

#include "cpu/half.h"

// A step that the epilogue lacks must not compile. Layer refuses the numbers that are no step.
#pragma GCC diagnostic error "-Wswitch"

namespace bnnrt {
namespace {

constexpr int kBlock = 4 * kRows;  // pixels that share one pass over the filters
constexpr int kMaxTasks = 256;
constexpr int kMaxZeroPoint = 1024;

struct Pixel {
  int64_t image;
  int y, x;
};

bool inside(int y, int x, int height, int width) { return y >= 0 && y < height && x >= 0 && x < width; }
bool bit(const uint32_t* words, int index) { return words[index / 32] >> index % 32 & 1; }

// Calls visit(tap, pixel) for each tap of the window that lies in the image.
template <class Visit>
void for_taps(const Window& window, int height, int width, Pixel at, Visit visit) {
  for (int row = 0; row < window.y.size; ++row)
    for (int column = 0; column < window.x.size; ++column)
      if (const int y = window.y.input(at.y, row), x = window.x.input(at.x, column); inside(y, x, height, width))
        visit(row * window.x.size + column, Pixel{at.image, y, x});
}

// The same, as visit(tap, pixel, count) for each run of taps whose pixels are adjacent.
template <class Visit>
void for_lines(const Window& window, int height, int width, Pixel at, Visit visit) {
  if (window.x.dilation > 1)
    return for_taps(window, height, width, at, [&](int tap, Pixel source) { visit(tap, source, 1); });
  const int left = window.x.input(at.x, 0), first = std::max(0, -left), last = std::min(window.x.size, width - left);
  for (int row = 0; row < window.y.size && first < last; ++row)
    if (const int y = window.y.input(at.y, row); y >= 0 && y < height)
      visit(row * window.x.size + first, Pixel{at.image, y, left + first}, last - first);
}

bool overhangs(const Slide& slide, int output, int length) {
  return slide.input(output, 0) < 0 || slide.input(output, slide.size - 1) >= length;
}

int64_t first_element(const Port& port, Pixel at) {
  return at.image * port.elements() + int64_t(at.y * port.width + at.x) * (port.channels_last ? port.depth() : 1);
}

void load(const Port& port, const void* data, Pixel at, float* out) {
  const int64_t first = first_element(port, at), stride = port.channels_last ? 1 : port.pixels();
  if (port.packed()) {
    const uint32_t* words = static_cast<const uint32_t*>(data) + first;
    for (int c = 0; c < port.channels; ++c)
      out[c] = port.low() + port.gain() * (bit(words, c) + (port.planes() > 1 && bit(words + port.words(), c)));
  } else if (port.encoding == Encoding::kUint8) {
    for (int c = 0; c < port.channels; ++c) out[c] = static_cast<const uint8_t*>(data)[first + c * stride];
  } else if (port.encoding == Encoding::kFloat16) {
    for (int c = 0; c < port.channels; ++c) out[c] = from_half(static_cast<const uint16_t*>(data)[first + c * stride]);
  } else {
    for (int c = 0; c < port.channels; ++c) out[c] = static_cast<const float*>(data)[first + c * stride];
  }
}

void store(const Port& port, void* data, Pixel at, const float* v) {
  const int64_t first = first_element(port, at), stride = port.channels_last ? 1 : port.pixels();
  if (port.encoding == Encoding::kFloat16)
    for (int c = 0; c < port.channels; ++c) static_cast<uint16_t*>(data)[first + c * stride] = to_half(v[c]);
  else
    for (int c = 0; c < port.channels; ++c) static_cast<float*>(data)[first + c * stride] = v[c];
}

void pool(const Port& port, const void* data, const Window& window, Reduce reduce, Pixel at, float* out, float* tap) {
  std::fill_n(out, port.channels, reduce == Reduce::kMax ? -std::numeric_limits<float>::infinity() : 0.f);
  int count = 0;
  for_taps(window, port.height, port.width, at, [&](int, Pixel source) {
    load(port, data, source, tap);
    ++count;
    if (reduce == Reduce::kMax)
      for (int c = 0; c < port.channels; ++c) out[c] = tap[c] > out[c] || tap[c] != tap[c] ? tap[c] : out[c];
    else
      for (int c = 0; c < port.channels; ++c) out[c] += tap[c];
  });
  if (reduce == Reduce::kMax) return;
  const float divisor = reduce == Reduce::kMean ? window.taps() : count;
  for (int c = 0; c < port.channels; ++c) out[c] /= divisor;
}

// In double precision, so that the CPU and the GPU round to the same floats whatever their exp and order of addition.
void softmax(float* v, int count, bool logarithm) {
  const double top = *std::max_element(v, v + count);
  double total = 0;
  for (int c = 0; c < count; ++c) total += std::exp(v[c] - top);
  const double log_total = std::log(total);
  for (int c = 0; c < count; ++c) v[c] = logarithm ? v[c] - top - log_total : std::exp(v[c] - top - log_total);
}

size_t panel_index(int channel, int k, int depth) {
  return (size_t(channel / kPanel) * depth + k) * kPanel + channel % kPanel;
}

}  // namespace

// One task's scratch memory, and the work on one block of pixels.
class CpuLayer::Worker {
 public:
  Worker(const CpuLayer& owner, const std::vector<Tensor>& operands, void* values, uint32_t* bits)
      : owner_(owner),
        layer_(owner.layer_),
        operands_(operands),
        values_(values),
        bits_(bits),
        stride_(owner.stride_),
        depth_(owner.depth_),
        v_(size_t(kBlock) * stride_),
        counts_(layer_.core == Core::kBinary ? v_.size() : 0),
        bit_patches_(layer_.core == Core::kBinary ? kBlock * depth_ : 0),
        float_patches_(layer_.core == Core::kDirect ? kBlock * depth_ : 0),
        tap_(std::max(stride_, layer_.shortcut ? layer_.shortcut->port.channels : 0)),
        added_(tap_.size()) {}

  void run(int64_t first, int count) { owner_.products_.has_avx2 ? run_wide(first, count) : run_block(first, count); }

 private:
  // The same code, with its loops over channels compiled for wider vectors.
  [[gnu::flatten, gnu::target("avx2")]] void run_wide(int64_t first, int count) { run_block(first, count); }

  void run_block(int64_t first, int count) {
    const int pixels = layer_.height * layer_.width, rest = first % pixels;
    Pixel at{first / pixels, rest / layer_.width, rest % layer_.width};
    for (int i = 0; i < count; ++i) {
      pixels_[i] = at;
      if (++at.x == layer_.width)
        at = at.y + 1 < layer_.height ? Pixel{at.image, at.y + 1, 0} : Pixel{at.image + 1, 0, 0};
    }
    if (layer_.core == Core::kBinary)
      binary_core(count);
    else if (layer_.core == Core::kDirect)
      direct_core(count);
    else
      pool_core(count);
    for (int i = 0; i < count; ++i) epilogue(&v_[i * stride_], pixels_[i], first + i);
  }

  template <class T, class Sum, class Product>
  void multiply(Product product, const std::vector<T>& patches, const std::vector<T>& panels, int count, Sum* sums) {
    for (int column = 0; column < stride_; column += kPanel)
      for (int row = 0; row < count; row += kRows)
        product(&patches[row * depth_], &panels[size_t(column) * depth_], depth_, sums + row * stride_ + column,
                stride_);
  }

  void binary_core(int count) {
    const Port& input = layer_.inputs[0];
    const Window& window = layer_.window;
    const int words = input.depth(), half = window.taps() * words, stride = stride_;
    const bool grouped = layer_.groups > 1;
    std::fill_n(bit_patches_.begin(), count * depth_, 0);
    for (int i = 0; i < count; ++i) {
      uint32_t* patch = &bit_patches_[i * depth_];
      for_lines(window, input.height, input.width, pixels_[i], [&](int tap, Pixel source, int taps) {
        std::copy_n(static_cast<const uint32_t*>(operands_[0].data) + first_element(input, source), taps * words,
                    patch + tap * words);
      });
      if (grouped) std::transform(patch, patch + half, patch + half, std::bit_not());
    }
    multiply(owner_.products_.bits, bit_patches_, owner_.bit_panels_, count, counts_.data());

    for (int i = 0; i < count; ++i) {
      const int ones = grouped ? 0 : input.gain() * owner_.products_.population(&bit_patches_[i * depth_], depth_);
      const int shift = !grouped + (input.gain() == 2);
      const int32_t *counts = &counts_[i * stride], *offsets = owner_.offsets_.data();
      float* v = &v_[i * stride];
      for (int c = 0; c < stride; ++c) v[c] = (counts[c] << shift) - ones + offsets[c];
      const bool border =
          overhangs(window.y, pixels_[i].y, input.height) || overhangs(window.x, pixels_[i].x, input.width);
      if (!border || owner_.outside_.empty()) continue;
      for (int row = 0; row < window.y.size; ++row)
        for (int column = 0; column < window.x.size; ++column)
          if (!inside(window.y.input(pixels_[i].y, row), window.x.input(pixels_[i].x, column), input.height,
                      input.width)) {
            const int32_t* outside = &owner_.outside_[size_t(row * window.x.size + column) * stride];
            for (int c = 0; c < stride; ++c) v[c] += outside[c];
          }
    }
  }

  void direct_core(int count) {
    const Port& input = layer_.inputs[0];
    std::fill_n(float_patches_.begin(), count * depth_, 0.f);
    for (int i = 0; i < count; ++i)
      for_taps(layer_.window, input.height, input.width, pixels_[i], [&](int tap, Pixel source) {
        float* pixel = &float_patches_[i * depth_ + tap * input.channels];
        load(input, operands_[0].data, source, pixel);
        for (float zero : owner_.zero_points_) *pixel++ -= zero;
      });
    multiply(owner_.products_.floats, float_patches_, owner_.float_panels_, count, v_.data());
  }

  void pool_core(int count) {
    for (int i = 0; i < count; ++i) {
      float* next = &v_[i * stride_];
      for (size_t input = 0; input < layer_.inputs.size(); next += layer_.inputs[input++].channels)
        pool(layer_.inputs[input], operands_[input].data, layer_.window, layer_.reduce, pixels_[i], next, tap_.data());
      if (layer_.core != Core::kPool) softmax(&v_[i * stride_], layer_.channels, layer_.core == Core::kLogSoftmax);
    }
  }

  void epilogue(float* v, Pixel at, int64_t index) {
    const int n = layer_.channels;
    const float* row = owner_.table_.data();
    for (Step step : layer_.steps) {
      switch (step) {
        case Step::kScale:
          for (int c = 0; c < n; ++c) v[c] *= row[c];
          break;
        case Step::kShift:
          for (int c = 0; c < n; ++c) v[c] += row[c];
          break;
        case Step::kFloor:
          for (int c = 0; c < n; ++c) v[c] = v[c] < row[c] ? row[c] : v[c];
          break;
        case Step::kCeiling:
          for (int c = 0; c < n; ++c) v[c] = v[c] > row[c] ? row[c] : v[c];
          break;
        case Step::kPrelu:
          for (int c = 0; c < n; ++c) {
            const float sloped = v[c] * row[c];
            v[c] = v[c] < 0 ? sloped : v[c];
          }
          break;
        case Step::kShortcut:
          add_shortcut(v, at);
          break;
        case Step::kSign:
          emit_bits(v, row, bits_ + index * layer_.bits->depth());
          break;
      }
      row += layer_.rows(step) * stride_;
    }
    if (layer_.values) store(*layer_.values, values_, at, v);
  }

  void add_shortcut(float* v, Pixel at) {
    const auto& [port, first, count, window, reduce] = *layer_.shortcut;
    pool(port, operands_.back().data, window, reduce, at, added_.data(), tap_.data());
    for (int done = 0; done < count; done += port.channels)
      for (int c = 0, n = std::min(port.channels, count - done); c < n; ++c) v[first + done + c] += added_[c];
  }

  void emit_bits(const float* v, const float* thresholds, uint32_t* bits) const {
    const int words = layer_.bits->words();
    for (int plane = 0; plane < layer_.bits->planes(); ++plane, bits += words) {
      owner_.products_.compare(v, thresholds + plane * stride_, words, bits);
      for (int word = 0; word < words; ++word) bits[word] ^= owner_.below_[word];
    }
  }

  const CpuLayer& owner_;
  const Layer& layer_;
  const std::vector<Tensor>& operands_;
  void* values_;
  uint32_t* bits_;
  const int stride_, depth_;
  Pixel pixels_[kBlock];
  std::vector<float> v_;
  std::vector<int32_t> counts_;
  std::vector<uint32_t> bit_patches_;
  std::vector<float> float_patches_, tap_, added_;
};

CpuLayer::CpuLayer(Layer layer, const std::vector<Tensor>& constants)
    : layer_(std::move(layer)), stride_(round_up(layer_.channels, kPanel)) {
  const int rows = layer_.table_rows();
  require(constants.size() == size_t(layer_.has_weights() + layer_.has_zero_points() + (rows > 0)),
          "wrong number of inputs");
  if (layer_.has_weights()) {
    const Tensor& weights = constants[0];
    const bool packed = weights.element == Element::kInt32;
    const int inputs = layer_.inputs[0].channels / layer_.groups;
    const std::vector<int64_t> shape{layer_.channels, layer_.window.y.size, layer_.window.x.size,
                                     packed ? ceil_div(inputs, 32) : inputs};
    require(packed || (layer_.core == Core::kDirect && weights.element == Element::kFloat32),
            "the weights have the wrong type");
    require(weights.shape == shape, "the weights have the wrong shape");
    if (layer_.core == Core::kBinary)
      arrange_bits(static_cast<const uint32_t*>(weights.data));
    else
      arrange_floats(weights);
  }
  if (layer_.has_zero_points()) take_zero_points(constants[1]);
  if (rows > 0) {
    const Tensor& table = constants.back();
    require(table.element == Element::kFloat32 && table.shape == std::vector<int64_t>{rows, layer_.channels},
            "the table has the wrong type or shape");
    arrange_table(static_cast<const float*>(table.data));
  }
}

void CpuLayer::arrange_bits(const uint32_t* weights) {
  const Port& input = layer_.inputs[0];
  const Window& window = layer_.window;
  const int taps = window.taps(), inputs = input.channels / layer_.groups, words = ceil_div(inputs, 32);
  const int half = taps * input.depth();
  const bool grouped = layer_.groups > 1,
             padded = window.y.before || window.y.after || window.x.before || window.x.after;
  depth_ = grouped ? 2 * half : half;
  bit_panels_.resize(size_t(stride_) * depth_);
  offsets_.resize(stride_);
  if (padded && layer_.pad_value != input.low()) outside_.resize(size_t(taps) * stride_);

  for (int channel = 0; channel < layer_.channels; ++channel)
    for (int tap = 0; tap < taps; ++tap, weights += words) {
      const int plus = products_.population(weights, words), minus = inputs - plus;
      offsets_[channel] += input.low() * (plus - minus) - (grouped ? input.gain() * input.planes() * minus : 0);
      if (!outside_.empty())
        outside_[size_t(tap) * stride_ + channel] = (layer_.pad_value - input.low()) * (plus - minus);
      const int first = channel / (layer_.channels / layer_.groups) * inputs;
      for (int plane = 0; plane < input.planes(); ++plane) {
        const int k = tap * input.depth() + plane * input.words();
        if (!grouped)
          for (int word = 0; word < words; ++word) bit_panels_[panel_index(channel, k + word, depth_)] = weights[word];
        else
          for (int c = 0; c < inputs; ++c)
            bit_panels_[panel_index(channel, k + (first + c) / 32 + (bit(weights, c) ? 0 : half), depth_)] |=
                1u << (first + c) % 32;
      }
    }
}

void CpuLayer::arrange_floats(const Tensor& weights) {
  const int inputs = layer_.inputs[0].channels, taps = layer_.window.taps();
  depth_ = taps * inputs;
  float_panels_.resize(size_t(stride_) * depth_);
  for (int channel = 0; channel < layer_.channels; ++channel)
    for (int tap = 0; tap < taps; ++tap)
      for (int c = 0; c < inputs; ++c) {
        const int64_t first = (int64_t(channel) * taps + tap) * weights.shape[3];
        float_panels_[panel_index(channel, tap * inputs + c, depth_)] =
            weights.element == Element::kFloat32 ? static_cast<const float*>(weights.data)[first + c]
                                                 : 2.f * bit(static_cast<const uint32_t*>(weights.data) + first, c) - 1;
      }
}

void CpuLayer::take_zero_points(const Tensor& given) {
  require(given.element == Element::kFloat32 && given.shape == std::vector<int64_t>{layer_.inputs[0].channels},
          "the zero points have the wrong type or shape");
  const auto* zeros = static_cast<const float*>(given.data);
  zero_points_.assign(zeros, zeros + given.shape[0]);
  for (float zero : zero_points_) require(std::abs(zero) <= kMaxZeroPoint, "a zero point is out of range");
}

void CpuLayer::arrange_table(const float* table) {
  const int channels = layer_.channels;
  // Nothing is >= NaN, so the bits beyond the last channel stay zero.
  table_.assign(size_t(layer_.table_rows()) * stride_, std::numeric_limits<float>::quiet_NaN());
  for (int64_t row = 0; row < layer_.table_rows(); ++row)
    std::copy_n(table + row * channels, channels, &table_[row * stride_]);
  if (!layer_.bits) return;

  for (auto step = layer_.steps.begin(); *step != Step::kSign; ++step) table += layer_.rows(*step) * channels;
  const float *below = table + layer_.bits->planes() * channels, *invert = below + channels;
  const auto is_unit = [](const Slide& slide) {
    return slide.size == 1 && slide.stride == 1 && !slide.before && !slide.after;
  };
  pools_ = !is_unit(layer_.pool.y) || !is_unit(layer_.pool.x);
  below_.resize(layer_.bits->words());
  invert_.resize(below_.size());
  for (int c = 0; c < channels; ++c) {
    below_[c / 32] |= uint32_t((below[c] != 0) ^ (!pools_ && invert[c] != 0)) << c % 32;
    invert_[c / 32] |= uint32_t(invert[c] != 0) << c % 32;
  }
}

void CpuLayer::pool_bits(const uint32_t* unpooled, uint32_t* bits, int64_t image, int y) const {
  const Port& port = *layer_.bits;
  const Port whole{port.encoding, port.channels, layer_.height, layer_.width, true};
  const int depth = port.depth(), words = port.words();
  for (int x = 0; x < port.width; ++x) {
    uint32_t* out = bits + first_element(port, {image, y, x});
    std::fill_n(out, depth, 0);
    for_taps(layer_.pool, whole.height, whole.width, {image, y, x}, [&](int, Pixel source) {
      std::transform(out, out + depth, unpooled + first_element(whole, source), out, std::bit_or());
    });
    for (int word = 0; word < depth; ++word) out[word] ^= invert_[word < words ? word : word - words];
  }
}

void CpuLayer::run(const std::vector<Tensor>& operands, const std::vector<void*>& results, int64_t batch,
                   const ParallelFor& parallel_for) const {
  const auto in_shares = [&](int64_t count, auto work) {
    const int64_t tasks = std::min<int64_t>(count, kMaxTasks);
    parallel_for(tasks, [&](size_t task) { work(count * task / tasks, count * (task + 1) / tasks); });
  };
  const int64_t pixels = batch * layer_.height * layer_.width;
  if (pixels == 0) return;
  const std::unique_ptr<uint32_t[]> unpooled(new uint32_t[pools_ ? pixels * layer_.bits->depth() : 0]);
  uint32_t* const bits = static_cast<uint32_t*>(results.back());
  in_shares(ceil_div(pixels, kBlock), [&](int64_t first, int64_t last) {
    Worker worker(*this, operands, results.front(), pools_ ? unpooled.get() : bits);
    for (int64_t block = first; block < last; ++block)
      worker.run(block * kBlock, std::min<int64_t>(kBlock, pixels - block * kBlock));
  });
  if (!pools_) return;
  const int height = layer_.bits->height;
  in_shares(batch * height, [&](int64_t first, int64_t last) {
    for (int64_t line = first; line < last; ++line) pool_bits(unpooled.get(), bits, line / height, line % height);
  });
}

}  // namespace bnnrt
