// A portable layer, as bnnrt/core/layers.py describes it and docs/ops.md specifies it.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string_view>

#include "tensor.h"

namespace bnnrt {

constexpr int kAny = 0;    // in place of a height or a width that varies, and of a window's size that covers one
constexpr int kSame = -1;  // in place of one side's padding

enum class Core { kBinary, kDirect, kPool, kSoftmax, kLogSoftmax, kScores, kMix, kNorm, kLineSoftmax };
enum class Encoding { kFloat32, kFloat16, kSigns, kFlags, kTernary, kUint8, kUint2, kUint3, kUint4 };
enum class Reduce { kMax, kMean, kMeanInside };
enum class Border { kConstant, kReflect, kEdge, kWrap };
// clang-format off
enum class Step { kScale, kShift, kFloor, kCeiling, kPrelu, kShortcut, kSign, kGate,
                  kHardSwish, kSigmoid, kTanh, kSwish, kGelu, kGeluTanh };
// clang-format on
constexpr Step kLastStep = Step::kGeluTanh;

// A packed value is low + gain * sum(plane << exponent).
struct Coding {
  Encoding encoding;

  bool packed() const { return encoding >= Encoding::kSigns && encoding != Encoding::kUint8; }
  bool positional() const { return encoding >= Encoding::kUint2; }
  int planes() const {
    return positional() ? 2 + int(encoding) - int(Encoding::kUint2) : 1 + (encoding == Encoding::kTernary);
  }
  int exponent(int plane) const { return positional() ? plane : 0; }
  int thresholds() const { return positional() ? (1 << planes()) - 1 : planes(); }
  int low() const { return encoding == Encoding::kFlags || positional() ? 0 : -1; }
  int gain() const { return encoding == Encoding::kSigns ? 2 : 1; }
};

struct Port : Coding {
  int channels, height, width;
  bool channels_last;

  bool varies() const { return height == kAny || width == kAny; }
  bool floats() const { return encoding <= Encoding::kFloat16; }
  bool interleaved() const { return channels_last || channels == 1 || pixels() == 1; }
  int words() const { return ceil_div(channels, 32); }  // of one plane
  int depth() const { return packed() ? planes() * words() : channels; }
  int64_t pixels() const { return int64_t(height) * width; }
  int64_t elements() const { return pixels() * depth(); }
  Element element() const {
    if (encoding == Encoding::kUint8) return Element::kUint8;
    return packed() ? Element::kInt32 : encoding == Encoding::kFloat16 ? Element::kFloat16 : Element::kFloat32;
  }
};

struct Slide {
  int size = 1, stride = 1, dilation = 1, before = 0, after = 0;

  int input(int output, int tap) const { return output * stride + tap * dilation - before; }
  int span() const { return (size - 1) * dilation + 1; }
  bool is_unit() const { return size == 1 && stride == 1 && !before && !after; }

  // The first tap that is not before `place`, or the size.
  int tap_at(int output, int place) const {
    return std::clamp<int>(ceil_div(place - input(output, 0), dilation), 0, size);
  }
};

struct Window {
  Slide y, x;

  int taps() const { return y.size * x.size; }
  bool is_unit() const { return y.is_unit() && x.is_unit(); }
};

struct Spread {
  int factor, before, after;
};

struct Shuffle {
  Spread y, x;

  int phases() const { return y.factor * x.factor; }
};

struct Shortcut {
  Port port;
  int first, count;
  Window window;
  Reduce reduce;
};

struct Layer {
  // An attribute's integers by its name, or none where the node lacks it.
  using Attributes = std::function<std::vector<int64_t>(const char*)>;

  // Throws unless the attributes describe a layer that is safe to run. One that varies must be sized first.
  Layer(std::string_view op, const Attributes& attributes);

  // The layer on operands of these shapes. Throws unless it takes them.
  Layer sized(const std::vector<Tensor>& operands) const;
  // A transposed convolution as two layers: the sums of all its phases, and their shuffle with the epilogue.
  std::pair<Layer, Layer> split() const;

  bool has_weights() const { return core == Core::kBinary || core == Core::kDirect; }
  bool is_few_bit() const {
    return core == Core::kBinary && (coding.encoding != Encoding::kSigns || has_zero_points || inputs[0].positional());
  }
  int rows(Step step) const { return step == Step::kSign ? bits->thresholds() + 2 : step <= Step::kPrelu; }
  int filters() const { return channels * (shuffle ? shuffle->phases() : 1); }
  int table_rows() const;
  std::vector<Port> operands() const;
  std::vector<TensorType> results(int64_t batch) const;

  Core core;
  bool varies;
  std::vector<Port> inputs;
  int channels, height = kAny, width = kAny;  // of the core's result
  int groups, pad_value;
  Reduce reduce;
  Window window, pool;
  std::vector<Step> steps;
  std::optional<Shortcut> shortcut;
  std::optional<Port> values, bits, gate;
  std::vector<int64_t> values_shape;
  Coding coding{Encoding::kSigns};  // of packed weights
  bool has_zero_points;
  std::vector<int> picks;
  Border border = Border::kConstant;
  std::optional<Shuffle> shuffle;
  float epsilon = 0;
  bool centres = false;
};

}  // namespace bnnrt
