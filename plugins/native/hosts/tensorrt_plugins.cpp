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

class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
 public:
  Plugin(const char* op, std::string layer, std::shared_ptr<const Executor> executor)
      : op_(op), layer_(std::move(layer)), executor_(std::move(executor)), program_(executor_->program()) {
    for (const TensorType& input : program_.inputs)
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
      for (const TensorType& type : program_.outputs) {
        *out = {1, {in[0].d[0]}};
        for (int64_t size : type.shape) out->d[out->nbDims++] = builder.constant(size);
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
      std::vector<TensorType> largest;
      for (int i = 0; i < inputs; ++i) largest.push_back(tensor_type(in[i].desc.type, in[i].max));
      program_.batch_of(largest);
    });
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* in, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    return program_.workspace_bytes(in[0].max.d[0]);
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
      std::vector<TensorType> given;
      for (int i = 0; i < inputs; ++i) given.push_back(tensor_type(in[i].type, in[i].dims));
      program_.batch_of(given);
      executor_->load(nullptr);
    });
  }

  int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc*, const void* const* inputs, void* const* outputs,
                  void* workspace, cudaStream_t stream) noexcept override {
    return status([&] {
      executor_->enqueue(in[0].dims.d[0], inputs, outputs, workspace, reinterpret_cast<cuda::Stream>(stream));
    });
  }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &fields_; }

 private:
  template <class Action>
  int32_t status(Action action) const noexcept {
    return guarded(op_, layer_.c_str(), action);
  }

  // Past the program's own tensors come the constants and the workspace, both int32.
  static DataType type_at(const std::vector<TensorType>& types, size_t index) {
    return index < types.size() ? data_type(types[index].element) : DataType::kINT32;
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
