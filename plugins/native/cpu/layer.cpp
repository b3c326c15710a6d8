#include "cpu/layer.h"

#include <algorithm>
#include <utility>

namespace bnnrt {
namespace {

constexpr int kMaxSize = 1 << 24;          // of any one axis; float32 holds every sum of this many signs
constexpr int64_t kMaxElements = 1 << 30;  // of one sample, so that an int indexes it
constexpr int kMaxPlanePairs = 4, kMaxFewBitFanIn = 1 << 18;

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
    const Port port{{choice(Encoding::kUint4)}, next(1), next(1), next(1), next(0, 1) != 0};
    require(product({port.channels, port.height, port.width}) <= kMaxElements, "a sample has over 2^30 elements");
    require(port.channels_last || !port.packed(), "packed tensors are channels-last");
    return port;
  }

  Window window() {
    const Window window{slide(), slide()};
    require(int64_t(window.y.size) * window.x.size <= kMaxSize, "attribute '", name_, "' has too many taps");
    return window;
  }

 private:
  Slide slide() { return {next(1), next(1), next(1), next(0), next(0)}; }

  const char* name_;
  std::vector<int64_t> fields_;
  size_t position_ = 0;
};

std::pair<int, int> outputs(const Window& window, int height, int width) {
  const auto along = [](const Slide& slide, int length) -> int {
    const int64_t travel = length + slide.before + slide.after - int64_t(slide.size - 1) * slide.dilation - 1;
    require(travel >= 0, "a window is larger than its padded input");
    return travel / slide.stride + 1;
  };
  return {along(window.y, height), along(window.x, width)};
}

Core core_of(std::string_view op) {
  if (op == "BinaryFC" || op == "BinaryConv") return Core::kBinary;
  if (op == "DirectConv" || op == "WinogradConv") return Core::kDirect;
  if (op == "PackBits" || op == "UnpackBits" || op == "Pointwise") return Core::kPool;
  if (op == "RowSoftmax") return Core::kSoftmax;
  if (op == "RowLogSoftmax") return Core::kLogSoftmax;
  fail(op, " has no portable form");
}

void check_core(const Layer& layer) {
  require(!layer.inputs.empty(), "attribute 'inputs' is missing");
  require(product({layer.channels, layer.height, layer.width}) <= kMaxElements, "a sample has over 2^30 elements");
  const Port& first = layer.inputs[0];
  int64_t channels = 0;
  for (const Port& input : layer.inputs) {
    require(input.height == first.height && input.width == first.width, "the inputs differ in height or width");
    channels += input.channels;
  }
  require(layer.core == Core::kPool || (layer.picks.empty() && layer.border == Border::kConstant),
          "only a pool may pick channels, or have such a border");
  for (int pick : layer.picks) require(pick < channels, "attribute 'picks' holds ", pick, ", which is out of range");
  if (!layer.has_weights())
    return require((layer.picks.empty() ? channels : int64_t(layer.picks.size())) == layer.channels,
                   "inputs and outputs differ in channels");
  require(layer.inputs.size() == 1 && first.packed() == (layer.core == Core::kBinary), "wrong kind of input");
  require(channels % layer.groups == 0 && layer.channels % layer.groups == 0, "groups do not divide the channels");
  require(layer.core == Core::kBinary || (layer.groups == 1 && layer.pad_value == 0),
          "a float convolution has one group and zero padding");
  require(channels * layer.window.taps() <= kMaxSize, "a filter has over 2^24 weights");
  require(!layer.is_few_bit() || (first.planes() * layer.coding.planes() <= kMaxPlanePairs &&
                                  channels / layer.groups * layer.window.taps() <= kMaxFewBitFanIn),
          "a few-bit layer has over 4 pairs of planes, or over 2^18 weights in a filter");
}

void check_border(const Slide& slide, int length, Border border) {
  const int most = border == Border::kEdge ? kMaxSize : length - (border == Border::kReflect);
  require(slide.size == 1 && slide.stride == 1 && slide.dilation == 1 && std::max(slide.before, slide.after) <= most,
          "the window does not suit the border");
}

void check_epilogue(const Layer& layer) {
  const std::pair extent(layer.height, layer.width);
  const auto count = [&](Step step) { return std::count(layer.steps.begin(), layer.steps.end(), step); };
  require(count(Step::kSign) == layer.bits.has_value() && count(Step::kShortcut) == layer.shortcut.has_value(),
          "the steps do not match the shortcut and the bits");
  require(count(Step::kGate) == layer.gate.has_value(), "the steps do not match the gate");
  if (const auto& port = layer.gate)
    require(port->floats() && (port->channels == 1 || port->channels == layer.channels) &&
                (port->pixels() == 1 || std::pair(port->height, port->width) == extent),
            "attribute 'gate' does not match the core");
  require(layer.values || layer.bits, "the layer has no result");
  if (const auto& port = layer.values)
    require(port->floats() && port->channels == layer.channels && std::pair(port->height, port->width) == extent &&
                product(layer.values_shape) == port->elements(),
            "attribute 'values' does not match the core");
  if (const auto& port = layer.bits)
    require(port->packed() && port->channels == layer.channels &&
                std::pair(port->height, port->width) == outputs(layer.pool, layer.height, layer.width),
            "attribute 'bits' does not match the core");
  if (const auto& added = layer.shortcut)
    require(added->port.floats() && added->first + added->count <= layer.channels &&
                (added->first >= 0 ||
                 (added->first + added->count == layer.channels && added->count <= added->port.channels)) &&
                outputs(added->window, added->port.height, added->port.width) == extent,
            "attribute 'shortcut' does not match the core");
}

}  // namespace

Layer::Layer(std::string_view op, const Attributes& attributes) : core(core_of(op)) {
  for (Fields fields(attributes, "inputs"); fields.more();) inputs.push_back(fields.port());
  Fields numbers(attributes, "core");
  channels = numbers.next(1);
  groups = numbers.next(1);
  pad_value = numbers.next(-1, 1);
  reduce = numbers.choice(Reduce::kMeanInside);
  window = Fields(attributes, "window").window();
  if (!inputs.empty()) std::tie(height, width) = outputs(window, inputs[0].height, inputs[0].width);
  has_zero_points = core == Core::kDirect && !inputs.empty() && inputs[0].encoding == Encoding::kUint8;
  if (Fields fields(attributes, "coding"); fields.more()) {
    coding = {fields.choice(Encoding::kUint4)};
    has_zero_points = fields.next(0, 1);
    require(core == Core::kBinary && coding.packed(), "attribute 'coding' is for a binary core's packed weights");
  }
  for (Fields fields(attributes, "picks"); fields.more();) picks.push_back(fields.next(0));
  if (Fields fields(attributes, "border"); fields.more()) border = fields.choice(Border::kWrap);
  check_core(*this);
  if (border != Border::kConstant)
    check_border(window.y, inputs[0].height, border), check_border(window.x, inputs[0].width, border);
  require(op != "WinogradConv" || inputs[0].floats(), "wrong kind of input");

  for (Fields fields(attributes, "steps"); fields.more();) steps.push_back(fields.choice(kLastStep));
  if (Fields fields(attributes, "shortcut"); fields.more())
    shortcut = {fields.port(), fields.next(-kMaxSize), fields.next(1), fields.window(),
                fields.choice(Reduce::kMeanInside)};
  if (Fields fields(attributes, "gate"); fields.more()) gate = fields.port();
  if (Fields fields(attributes, "values"); fields.more()) {
    values = fields.port();
    for (Fields axes(attributes, "values_shape"); axes.more();) values_shape.push_back(axes.next(1, kMaxElements));
    if (values_shape.empty()) {
      values_shape = {values->height, values->width};
      values_shape.insert(values->channels_last ? values_shape.end() : values_shape.begin(), values->channels);
    }
  }
  if (Fields fields(attributes, "bits"); fields.more()) {
    bits = fields.port();
    pool = Fields(attributes, "pool").window();
  }
  check_epilogue(*this);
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
