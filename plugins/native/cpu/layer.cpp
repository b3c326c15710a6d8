#include "cpu/layer.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace bnnrt {
namespace {

constexpr int kMaxSize = 1 << 24;          // of any one axis; float32 holds every sum of this many signs
constexpr int64_t kMaxElements = 1 << 30;  // of one sample, so that an int indexes it
constexpr int kMaxPlanePairs = 4, kMaxFewBitFanIn = 1 << 18, kMaxFactor = 64;
enum Axis { kHeight = -1, kWidth = -2, kPixels = -3 };  // in values_shape

// Reads the integers of one attribute in order, each within its bounds.
class Fields {
 public:
  Fields(const Layer::Attributes& attributes, const char* name) : name_(name), fields_(attributes(name)) {}

  bool more() const { return position_ < fields_.size(); }

  int next(int least, int most = kMaxSize) {
    require(more(), "attribute '", name_, "' is missing or too short");
    const int64_t field = fields_[position_++];
    require(field >= least && field <= most, "attribute '", name_, "' holds ", field, ", which is out of range");
    return field;
  }

  template <class Enum>
  Enum choice(Enum last) {
    return Enum(next(0, int(last)));
  }

  Port port() {
    const Port port{{choice(Encoding::kUint4)}, next(1), next(kAny), next(kAny), next(0, 1) != 0};
    require(port.channels_last || !port.packed(), "packed tensors are channels-last");
    return port;
  }

  Window window(int least_size = 1, int least_stride = 1) {
    const Window window{slide(least_size, least_stride), slide(least_size, least_stride)};
    require(int64_t(window.y.size) * window.x.size <= kMaxSize, "attribute '", name_, "' has too many taps");
    return window;
  }

  Spread spread() { return {next(1, kMaxFactor), next(0), next(0)}; }

 private:
  Slide slide(int least_size, int least_stride) {
    const Slide slide{next(least_size), next(least_stride), next(1), next(kSame), next(kSame)};
    const int64_t span = int64_t(slide.size - 1) * slide.dilation + 1;
    const bool same = slide.before == kSame || slide.after == kSame, plain = !slide.before && !slide.after;
    require(span <= 4 * kMaxSize && (!same || slide.before + slide.after == kSame) &&
                (slide.stride || (slide.size == 1 && plain)),
            "attribute '", name_, "' is no window");
    return slide;
  }

  const char* name_;
  std::vector<int64_t> fields_;
  size_t position_ = 0;
};

Core core_of(std::string_view op) {
  if (op == "BinaryFC" || op == "BinaryConv" || op == "BinaryConvTranspose") return Core::kBinary;
  if (op == "DirectConv" || op == "WinogradConv") return Core::kDirect;
  if (op == "PackBits" || op == "UnpackBits" || op == "Pointwise") return Core::kPool;
  if (op == "RowSoftmax") return Core::kSoftmax;
  if (op == "RowLogSoftmax") return Core::kLogSoftmax;
  if (op == "BinaryMatMul") return Core::kMix;
  if (op == "RowNorm") return Core::kNorm;
  if (op == "LineSoftmax") return Core::kLineSoftmax;
  fail(op, " has no portable form");
}

void check_heads(const Layer& layer) {
  require(layer.inputs.size() == 2, "a product has two inputs");
  const Port &left = layer.inputs[0], &right = layer.inputs[1];
  require(left.packed() && right.packed() && !left.positional() && !right.positional(), "wrong kind of input");
  const bool scores = layer.core == Core::kScores;
  require(right.channels % layer.groups == 0 && left.channels == (scores ? right.channels : layer.groups) &&
              layer.channels == (scores ? layer.groups : right.channels),
          "the heads do not match the channels");
  require(right.height == 1 && (!scores || left.height == 1), "the tokens are not one line");
}

void check_core(const Layer& layer) {
  require(!layer.inputs.empty(), "attribute 'inputs' is missing");
  const Port& first = layer.inputs[0];
  int64_t channels = 0;
  for (const Port& input : layer.inputs) channels += input.channels;
  const bool pool = layer.core == Core::kPool,
             softmax = layer.core == Core::kSoftmax || layer.core == Core::kLogSoftmax;
  require(pool || (layer.picks.empty() && layer.border == Border::kConstant),
          "only a pool may pick channels, or have such a border");
  require(layer.has_weights() || softmax || (pool && !layer.shuffle) || layer.window.is_unit(),
          "the window does not suit the op");
  require(int64_t(layer.channels) * (layer.shuffle ? layer.shuffle->phases() : 1) <= kMaxSize, "too many channels");
  for (int pick : layer.picks) require(pick < channels, "attribute 'picks' holds ", pick, ", which is out of range");
  if (layer.core == Core::kScores || layer.core == Core::kMix) return check_heads(layer);
  require(pool || softmax || layer.inputs.size() == 1, "wrong kind of input");
  if (!layer.picks.empty()) channels = layer.picks.size();
  if (!layer.has_weights())
    return require(channels == layer.channels || channels == layer.filters(), "inputs and outputs differ in channels");
  require(first.packed() == (layer.core == Core::kBinary), "wrong kind of input");
  require(channels % layer.groups == 0 && layer.filters() % layer.groups == 0, "groups do not divide the channels");
  require(layer.core == Core::kBinary || (layer.groups == 1 && layer.pad_value == 0),
          "a float convolution has one group and zero padding");
  require(channels * layer.window.taps() <= kMaxSize, "a filter has over 2^24 weights");
  require(!layer.is_few_bit() || (first.planes() * layer.coding.planes() <= kMaxPlanePairs &&
                                  channels / layer.groups * layer.window.taps() <= kMaxFewBitFanIn),
          "a few-bit layer has over 4 pairs of planes, or over 2^18 weights in a filter");
}

void check_epilogue(const Layer& layer) {
  const auto count = [&](Step step) { return std::count(layer.steps.begin(), layer.steps.end(), step); };
  require(count(Step::kSign) == layer.bits.has_value() && count(Step::kShortcut) == layer.shortcut.has_value(),
          "the steps do not match the shortcut and the bits");
  require(count(Step::kGate) == layer.gate.has_value(), "the steps do not match the gate");
  if (const auto& port = layer.gate)
    require(port->floats() && (port->channels == 1 || port->channels == layer.channels),
            "attribute 'gate' does not match the core");
  require(layer.values || layer.bits, "the layer has no result");
  if (const auto& port = layer.values)
    require(port->floats() && port->channels == layer.channels, "attribute 'values' does not match the core");
  if (const auto& port = layer.bits)
    require(port->packed() && port->channels == layer.channels, "attribute 'bits' does not match the core");
  if (const auto& added = layer.shortcut)
    require(added->port.floats() && added->first + added->count <= layer.channels &&
                (added->first >= 0 ||
                 (added->first + added->count == layer.channels && added->count <= added->port.channels)),
            "attribute 'shortcut' does not match the core");
}

void check_size(int64_t channels, int64_t height, int64_t width) {
  require(height > 0 && width > 0, "an image has no pixels");
  require(height <= kMaxSize && width <= kMaxSize, "an image has over 2^24 pixels on a side");
  require(product({channels, height, width}) <= kMaxElements, "a sample has over 2^30 elements");
}

// Gives a slide numbers for kAny and kSame, and returns its outputs.
int slide_over(Slide& slide, int length) {
  if (slide.size == kAny) slide = {length};
  if (slide.before == kSame || slide.after == kSame) {
    const int total = std::max(0, slide.span() - 1 - (length - 1) % slide.stride);
    slide.before = slide.after == kSame ? total / 2 : total - total / 2;
    slide.after = total - slide.before;
  }
  const int travel = length + slide.before + slide.after - slide.span();
  require(travel >= 0, "a window is larger than its padded input");
  return travel / slide.stride + 1;
}

void fit(Port& port, int height, int width, const char* name) {
  require((port.height == kAny || port.height == height) && (port.width == kAny || port.width == width), "attribute '",
          name, "' does not match the core");
  port.height = height, port.width = width;
}

void check_border(const Slide& slide, int length, Border border) {
  const int most = border == Border::kEdge ? kMaxSize : length - (border == Border::kReflect);
  require(slide.size == 1 && slide.stride == 1 && slide.dilation == 1 && std::max(slide.before, slide.after) <= most,
          "the window does not suit the border");
}

void size_core(Layer& layer) {
  const Port &first = layer.inputs[0], &last = layer.inputs.back();
  int64_t height = first.width, width = last.width;
  if (layer.core == Core::kMix) {
    require(first.width == last.width, "the attention and the values differ in their number of tokens");
    height = 1, width = first.height;
  } else if (layer.core != Core::kScores) {
    for (const Port& input : layer.inputs)
      require(input.height == first.height && input.width == first.width, "the inputs differ in height or width");
    height = slide_over(layer.window.y, first.height), width = slide_over(layer.window.x, first.width);
    require(int64_t(layer.window.y.size) * layer.window.x.size <= kMaxSize, "a window has over 2^24 taps");
  }
  if (layer.border != Border::kConstant)
    check_border(layer.window.y, first.height, layer.border), check_border(layer.window.x, first.width, layer.border);
  if (const auto& shuffle = layer.shuffle) {
    check_size(layer.filters(), height, width);
    height = height * shuffle->y.factor - shuffle->y.before - shuffle->y.after;
    width = width * shuffle->x.factor - shuffle->x.before - shuffle->x.after;
  }
  check_size(layer.channels, height, width);
  layer.height = height, layer.width = width;
}

// Works out all sizes from those of the operands.
void size(Layer& layer) {
  for (const Port& port : layer.operands()) check_size(port.channels, port.height, port.width);
  size_core(layer);
  const int height = layer.height, width = layer.width;
  if (const auto& port = layer.gate)
    require((port->height == 1 || port->height == height) && (port->width == 1 || port->width == width),
            "the gate does not match the core in height or width");
  if (auto& added = layer.shortcut) {
    const auto yields = [](Slide& slide, int length, int wanted) {
      return !slide.stride || slide_over(slide, length) == wanted;
    };
    require(yields(added->window.y, added->port.height, height) && yields(added->window.x, added->port.width, width),
            "the shortcut does not match the core in height or width");
  }
  if (auto& port = layer.values) {
    fit(*port, height, width, "values");
    std::vector<int64_t>& shape = layer.values_shape;
    if (shape.empty()) {
      shape = {height, width};
      shape.insert(port->channels_last ? shape.end() : shape.begin(), port->channels);
    }
    for (int64_t& axis : shape)
      axis = axis == kHeight ? height : axis == kWidth ? width : axis == kPixels ? port->pixels() : axis;
    require(product(shape) == port->elements(), "attribute 'values' does not match the core");
  }
  if (auto& port = layer.bits) {
    fit(*port, slide_over(layer.pool.y, height), slide_over(layer.pool.x, width), "bits");
    check_size(port->channels, port->height, port->width);
  }
  layer.varies = false;
}

// Where both sizes vary the shape must be the port's own. Otherwise any shape serves.
void measure(Port& port, const std::vector<int64_t>& shape, size_t index) {
  int64_t height = port.height, width = port.width;
  if (height == kAny && width == kAny) {
    require(shape.size() == 4, "input ", index, " has ", shape.size(), " axes, not 4");
    height = shape[2 - port.channels_last], width = shape[3 - port.channels_last];
  } else if (port.varies()) {
    (height == kAny ? height : width) = product(shape, 1) / port.depth() / (height + width);
  }
  check_size(port.channels, height, width);
  port.height = height, port.width = width;
}

}  // namespace

Layer::Layer(std::string_view op, const Attributes& attributes) : core(core_of(op)) {
  for (Fields fields(attributes, "inputs"); fields.more();) inputs.push_back(fields.port());
  Fields numbers(attributes, "core");
  channels = numbers.next(1);
  groups = numbers.next(1);
  pad_value = numbers.next(-1, 1);
  reduce = numbers.choice(Reduce::kMeanInside);
  window = Fields(attributes, "window").window(core == Core::kPool ? kAny : 1);
  has_zero_points = core == Core::kDirect && !inputs.empty() && inputs[0].encoding == Encoding::kUint8;
  if (Fields fields(attributes, "coding"); fields.more()) {
    coding = {fields.choice(Encoding::kUint4)};
    has_zero_points = fields.next(0, 1);
    require(core == Core::kBinary && coding.packed(), "attribute 'coding' is for a binary core's packed weights");
  }
  for (Fields fields(attributes, "picks"); fields.more();) picks.push_back(fields.next(0));
  if (Fields fields(attributes, "border"); fields.more()) border = fields.choice(Border::kWrap);
  if (Fields fields(attributes, "shuffle"); fields.more()) shuffle = {fields.spread(), fields.spread()};
  require(core == Core::kPool || shuffle.has_value() == (op == "BinaryConvTranspose"),
          "the op does not match the shuffle");
  if (Fields fields(attributes, "scores"); core == Core::kMix && fields.more() && fields.next(0, 1))
    core = Core::kScores;
  if (Fields fields(attributes, "norm"); core == Core::kNorm) {
    const int32_t pattern = fields.next(0, 0x7F7FFFFF);
    std::memcpy(&epsilon, &pattern, sizeof epsilon);
    centres = fields.next(0, 1);
  }
  check_core(*this);
  require(op != "WinogradConv" || inputs[0].floats(), "wrong kind of input");

  for (Fields fields(attributes, "steps"); fields.more();) steps.push_back(fields.choice(kLastStep));
  if (Fields fields(attributes, "shortcut"); fields.more())
    shortcut = {fields.port(), fields.next(-kMaxSize), fields.next(1), fields.window(1, 0),
                fields.choice(Reduce::kMeanInside)};
  if (Fields fields(attributes, "gate"); fields.more()) gate = fields.port();
  if (Fields fields(attributes, "values"); fields.more()) {
    values = fields.port();
    for (Fields axes(attributes, "values_shape"); axes.more();)
      values_shape.push_back(axes.next(kPixels, kMaxElements));
  }
  if (Fields fields(attributes, "bits"); fields.more()) {
    bits = fields.port();
    pool = Fields(attributes, "pool").window(kAny);
  }
  check_epilogue(*this);
  const std::vector<Port> ports = operands();
  varies = std::any_of(ports.begin(), ports.end(), std::mem_fn(&Port::varies));
  if (!varies) size(*this);
}

Layer Layer::sized(const std::vector<Tensor>& operands) const {
  Layer layer = *this;
  for (size_t i = 0; i < inputs.size(); ++i) measure(layer.inputs[i], operands[i].shape, i);
  if (gate) measure(*layer.gate, operands[inputs.size()].shape, inputs.size());
  if (shortcut) measure(layer.shortcut->port, operands.back().shape, operands.size() - 1);
  size(layer);
  return layer;
}

std::pair<Layer, Layer> Layer::split() const {
  Layer sums = *this, rest = *this;
  sums.channels = filters(), sums.steps = {}, sums.values_shape = {};
  sums.shuffle.reset(), sums.shortcut.reset(), sums.gate.reset(), sums.bits.reset();
  sums.values = {{Encoding::kFloat32}, filters(), kAny, kAny, true};
  if (!varies) size(sums);
  rest.core = Core::kPool, rest.inputs = {*sums.values}, rest.window = {}, rest.reduce = Reduce::kMax;
  rest.has_zero_points = false;
  return {sums, rest};
}

int Layer::table_rows() const {
  int total = 0;
  for (Step step : steps) total += rows(step);
  return total;
}

std::vector<Port> Layer::operands() const {
  std::vector<Port> ports = inputs;
  if (gate) ports.push_back(*gate);
  if (shortcut) ports.push_back(shortcut->port);
  return ports;
}

std::vector<TensorType> Layer::results(int64_t batch) const {
  std::vector<TensorType> types;
  if (values) types.push_back({values->element(), values_shape});
  if (bits) types.push_back({bits->element(), {bits->height, bits->width, bits->depth()}});
  for (TensorType& type : types) type.shape.insert(type.shape.begin(), batch);
  return types;
}

}  // namespace bnnrt
