// The adapter for TensorRT. One class serves every op, because a compiled node is its program and nothing else.
// The node's last output is the workspace that ONNX Runtime needs. TensorRT lends a real one, so here it is one word.
#include <cstdio>
#include <cstring>
#include <string>

#include "executor/executor.h"
#include "hosts/tensorrt_abi.h"

namespace bnnrt {
namespace {

using namespace nvinfer1;

constexpr const char* kPluginVersion = "1";
constexpr const char* kProgramField = "program";

// TensorRT takes only a status from a plugin, and its logger's layout differs between releases: the reason goes to
// standard error, and TensorRT's own error follows it.
template <class Action>
int32_t guarded(const char* op, const char* layer, Action action) noexcept {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bnnrt %s '%s': %s\n", op, layer, error.what());
    return -1;
  }
}

DataType data_type(Element element) {
  return element == Element::kFloat32   ? DataType::kFLOAT
         : element == Element::kFloat16 ? DataType::kHALF
                                        : DataType::kINT32;
}

TensorType tensor_type(DataType type, const Dims& dims) {
  require(dims.nbDims >= 0, "an input has no shape");
  for (Element element : {Element::kFloat32, Element::kFloat16, Element::kInt32})
    if (data_type(element) == type) return {element, {dims.d, dims.d + dims.nbDims}};
  fail("an input is not float32, float16 or int32");
}

// A program's expressions as TensorRT's, so that it knows the outputs' shapes before a run.
class Dimensions {
 public:
  Dimensions(const Program& program, const DimsExprs* inputs, IExprBuilder& builder)
      : program_(program), inputs_(inputs), builder_(builder), known_(program.expressions.size()) {}

  const IDimensionExpr* of(Field field, int depth = 0) {
    if (!field.varies()) return builder_.constant(field.code);
    require(depth < kDeepest, "the program is damaged: a size is nested too deeply");
    const auto& [operation, left, right] = program_.expressions[~field.code];
    const IDimensionExpr*& own = known_[~field.code];
    if (!own)
      own = operation == Operation::kAxis ? axis(left.code, right.code)
                                          : apply(as_tensorrts(operation), of(left, depth + 1), of(right, depth + 1));
    return own;
  }

 private:
  using Operation = Expression::Operation;
  static constexpr int kDeepest = 4096;

  static DimensionOperation as_tensorrts(Operation operation) {
    constexpr DimensionOperation kFromAdd[] = {DimensionOperation::kSUM, DimensionOperation::kSUB,
                                               DimensionOperation::kPROD, DimensionOperation::kFLOOR_DIV,
                                               DimensionOperation::kMAX};
    require(operation <= Operation::kMaximum, "the program is damaged: no shape is made so");
    return kFromAdd[int(operation) - int(Operation::kAdd)];
  }

  const IDimensionExpr* apply(DimensionOperation operation, const IDimensionExpr* a, const IDimensionExpr* b) const {
    require(a && b, "TensorRT refused an expression for a shape");
    return builder_.operation(operation, *a, *b);
  }

  const IDimensionExpr* axis(int64_t index, int64_t axis) const {
    const DimsExprs& shape = inputs_[index];
    require(axis + 1 < shape.nbDims, "input ", index, " has too few axes");
    if (axis != Expression::kElements) return shape.d[axis + 1];
    const IDimensionExpr* elements = builder_.constant(1);
    for (int i = 1; i < shape.nbDims; ++i) elements = apply(DimensionOperation::kPROD, elements, shape.d[i]);
    return elements;
  }

  const Program& program_;
  const DimsExprs* inputs_;
  IExprBuilder& builder_;
  std::vector<const IDimensionExpr*> known_;
};

class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
 public:
  Plugin(const char* op, std::string layer, std::shared_ptr<const Executor> executor)
      : op_(op), layer_(std::move(layer)), executor_(std::move(executor)), program_(executor_->program()) {
    for (const Sample& input : program_.inputs)
      require(input.element != Element::kUint8,
              "TensorRT hands no uint8 to a plugin: make the engine with `bnnrt build`");
  }

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override {
    IPluginV3* copy = nullptr;
    status([&] { copy = new Plugin(op_, layer_, executor_); });
    return copy;
  }

  const char* getPluginName() const noexcept override { return op_; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kDomain; }

  int32_t getNbOutputs() const noexcept override { return program_.outputs.size() + 1; }

  int32_t getOutputDataTypes(DataType* out, int32_t outputs, const DataType*, int32_t inputs) const noexcept override {
    return status([&] {
      require_counts(inputs, outputs);
      for (int i = 0; i < outputs; ++i) out[i] = type_at(program_.outputs, i);
    });
  }

  int32_t getOutputShapes(const DimsExprs* in, int32_t inputs, const DimsExprs*, int32_t, DimsExprs* out,
                          int32_t outputs, IExprBuilder& builder) noexcept override {
    return status([&] {
      require_counts(inputs, outputs);
      require(in[0].nbDims > 0, "input 0 has no batch axis");
      Dimensions dimensions(program_, in, builder);
      for (const Sample& type : program_.outputs) {
        *out = {1, {in[0].d[0]}};
        for (Field size : type.shape) out->d[out->nbDims++] = dimensions.of(size);
        ++out;
      }
      *out = {1, {builder.constant(1)}};
    });
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* all, int32_t inputs,
                                 int32_t) noexcept override {
    const DataType type =
        position < inputs ? type_at(program_.inputs, position) : type_at(program_.outputs, position - inputs);
    return all[position].desc.format == TensorFormat::kLINEAR && all[position].desc.type == type;
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc* in, int32_t inputs, const DynamicPluginTensorDesc*,
                          int32_t outputs) noexcept override {
    return status([&] {
      require_counts(inputs, outputs);
      bounds_of(in);
    });
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* in, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    size_t bytes = 0;  // if this fails, so has configurePlugin
    status([&] { bytes = program_.workspace_bytes(bounds_of(in)); });
    return bytes;
  }

  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override {
    try {
      executor_->load(nullptr);
    } catch (const std::exception&) {
      // A builder may attach with no GPU, or another than the target. Before a real run, onShapeChange reports it.
    }
    return clone();
  }

  int32_t onShapeChange(const PluginTensorDesc* in, int32_t inputs, const PluginTensorDesc*,
                        int32_t outputs) noexcept override {
    return status([&] {
      require_counts(inputs, outputs);
      sizes_of(in);
      executor_->load(nullptr);
    });
  }

  int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc*, const void* const* inputs, void* const* outputs,
                  void* workspace, cudaStream_t stream) noexcept override {
    return status(
        [&] { executor_->enqueue(sizes_of(in), inputs, outputs, workspace, reinterpret_cast<cuda::Stream>(stream)); });
  }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &fields_; }

 private:
  template <class Action>
  int32_t status(Action action) const noexcept {
    return guarded(op_, layer_.c_str(), action);
  }

  // Past the program's own tensors come the constants and the workspace, both int32.
  static DataType type_at(const std::vector<Sample>& types, size_t index) {
    return index < types.size() ? data_type(types[index].element) : DataType::kINT32;
  }

  Sizes sizes_of(const PluginTensorDesc* in) const {
    std::vector<TensorType> given;
    for (size_t i = 0; i <= program_.inputs.size(); ++i) given.push_back(tensor_type(in[i].type, in[i].dims));
    return program_.sizes_of(given);
  }

  // No size falls as an input grows, so the workspace of the largest serves all.
  Sizes bounds_of(const DynamicPluginTensorDesc* in) const {
    std::vector<TensorType> largest;
    for (size_t i = 0; i <= program_.inputs.size(); ++i) largest.push_back(tensor_type(in[i].desc.type, in[i].max));
    return program_.bounds_of(largest);
  }

  void require_counts(int inputs, int outputs) const {
    require(size_t(inputs) == program_.inputs.size() + 1 && outputs == getNbOutputs(),
            "the node's inputs and outputs are not those of its program");
  }

  const char* op_;
  std::string layer_;
  std::shared_ptr<const Executor> executor_;
  const Program& program_;
  const PluginField field_{kProgramField, program_.words().data(), PluginFieldType::kINT32,
                           int32_t(program_.words().size())};
  const PluginFieldCollection fields_{1, &field_};
};

class Creator final : public IPluginCreatorV3One {
 public:
  explicit Creator(const char* op) : op_(op) {}

  IPluginV3* createPlugin(const char* name, const PluginFieldCollection* given, TensorRTPhase) noexcept override {
    const char* layer = name ? name : "";
    IPluginV3* plugin = nullptr;
    guarded(op_, layer, [&] { plugin = new Plugin(op_, layer, std::make_shared<Executor>(program_in(given))); });
    return plugin;
  }

  const PluginFieldCollection* getFieldNames() noexcept override { return &fields_; }
  const char* getPluginName() const noexcept override { return op_; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kDomain; }

 private:
  static std::vector<int32_t> program_in(const PluginFieldCollection* given) {
    for (int i = 0; given && i < given->nbFields; ++i) {
      const PluginField& field = given->fields[i];
      if (!field.name || std::strcmp(field.name, kProgramField) != 0 || !field.data) continue;
      require(field.type == PluginFieldType::kINT32 && field.length > 0, "attribute 'program' is not int32");
      std::vector<int32_t> words(field.length);
      std::memcpy(words.data(), field.data, 4 * words.size());  // an engine's fields need not be aligned
      return words;
    }
    fail("the model has no GPU code yet: run `bnnrt compile` on it");
  }

  const char* op_;
  const PluginField field_{kProgramField, nullptr, PluginFieldType::kINT32, 0};
  const PluginFieldCollection fields_{1, &field_};
};

}  // namespace
}  // namespace bnnrt

extern "C" void setLoggerFinder(nvinfer1::ILoggerFinder*) {}

extern "C" nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static const auto creators = [] {
    std::vector<nvinfer1::IPluginCreatorInterface*> all;
    for (const char* op : bnnrt::kOps) all.push_back(new bnnrt::Creator(op));  // the registry may use them until exit
    return all;
  }();
  count = creators.size();
  return creators.data();
}
