// Makes the calls that TensorRT makes on a plugin, from building to running. It is compiled against NVIDIA's headers
// and the library against ours, so a method out of order fails here. tests/hosts/test_tensorrt_host.py drives it.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

using namespace nvinfer1;

#define EXPECT(condition) \
  if (!(condition)) throw std::runtime_error(#condition)

namespace {

using Shapes = const PluginTensorDesc*;

// An expression over the inputs' axes.
struct Size final : IDimensionExpr {
  explicit Size(std::function<int64_t(Shapes)> at) : at(std::move(at)) {}
  std::function<int64_t(Shapes)> at;
};

class Sizes final : public IExprBuilder {
 public:
  Sizes() { mImpl = &pool_; }

  const IDimensionExpr* axis(int input, int axis) {
    return &pool_.sizes.emplace_back([=](Shapes inputs) { return inputs[input].dims.d[axis]; });
  }

 private:
  struct Pool final : apiv::VExprBuilder {
    const IDimensionExpr* constant(int64_t value) override {
      return &sizes.emplace_back([=](Shapes) { return value; });
    }
    const IDimensionExpr* operation(DimensionOperation op, const IDimensionExpr& a, const IDimensionExpr& b) override {
      return &sizes.emplace_back([op, &a, &b](Shapes inputs) {
        return result_of(op, static_cast<const Size&>(a).at(inputs), static_cast<const Size&>(b).at(inputs));
      });
    }
    const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&, const IDimensionExpr&) override {
      std::abort();
    }
    std::deque<Size> sizes;
  } pool_;

  static int64_t result_of(DimensionOperation op, int64_t a, int64_t b) {
    switch (op) {
      case DimensionOperation::kSUM:
        return a + b;
      case DimensionOperation::kSUB:
        return a - b;
      case DimensionOperation::kPROD:
        return a * b;
      case DimensionOperation::kMAX:
        return std::max(a, b);
      case DimensionOperation::kFLOOR_DIV:
        return a / b - (a % b < 0);
      default:
        std::abort();
    }
  }
};

struct Engine {
  int inputs;
  std::shared_ptr<Sizes> sizes = std::make_shared<Sizes>();
  std::vector<DataType> types;  // of the inputs, then the outputs
  std::vector<DimsExprs> shapes;
  size_t workspace_bytes = 0;
  std::vector<PluginTensorDesc> current;  // of the last run
  std::shared_ptr<IPluginV3> attached;

  std::vector<PluginTensorDesc> tensors_for(Shapes given) const {
    std::vector<PluginTensorDesc> tensors;
    for (const DimsExprs& shape : shapes) {
      Dims dims{shape.nbDims, {}};
      for (int axis = 0; axis < dims.nbDims; ++axis) dims.d[axis] = static_cast<const Size*>(shape.d[axis])->at(given);
      tensors.push_back({dims, types[tensors.size()], TensorFormat::kLINEAR, 1});
    }
    return tensors;
  }
};

template <class Interface>
Interface& capability(IPluginV3& plugin, PluginCapabilityType type, const std::string& kind) {
  IPluginCapability* found = plugin.getCapabilityInterface(type);
  EXPECT(found && found->getInterfaceInfo().kind == kind && found->getInterfaceInfo().major == 1);
  return *static_cast<Interface*>(found);
}

IPluginV3OneRuntime& runtime_of(IPluginV3& plugin) {
  return capability<IPluginV3OneRuntime>(plugin, PluginCapabilityType::kRUNTIME, "PLUGIN_V3ONE_RUNTIME");
}

IPluginCreatorV3One& creator_of(const char* library, const std::string& op) {
  void* handle = dlopen(library, RTLD_NOW);
  EXPECT(handle && dlsym(handle, "setLoggerFinder") && dlsym(handle, "getCreators"));
  int32_t count = 0;
  auto* creators = reinterpret_cast<IPluginCreatorInterface* const* (*)(int32_t&)>(dlsym(handle, "getCreators"))(count);
  for (int i = 0; i < count; ++i) {
    EXPECT(creators[i]->getInterfaceInfo().kind == std::string("PLUGIN CREATOR_V3ONE"));
    EXPECT(creators[i]->getAPILanguage() == APILanguage::kCPP);
    auto& creator = *static_cast<IPluginCreatorV3One*>(creators[i]);
    if (creator.getPluginName() == op) return creator;
  }
  throw std::runtime_error("no creator for " + op);
}

void add_outputs(IPluginV3OneBuild& build, Engine& engine, Shapes given) {
  const int inputs = engine.inputs, outputs = build.getNbOutputs();
  auto& types = engine.types;
  auto& shapes = engine.shapes;
  types.resize(inputs + outputs), shapes.resize(inputs + outputs);
  for (int i = 0; i < inputs; ++i) {
    types[i] = given[i].type;
    shapes[i].nbDims = given[i].dims.nbDims;
    for (int axis = 0; axis < shapes[i].nbDims; ++axis) shapes[i].d[axis] = engine.sizes->axis(i, axis);
  }
  EXPECT(build.getOutputDataTypes(&types[inputs], outputs, types.data(), inputs) == 0);
  EXPECT(build.getOutputShapes(shapes.data(), inputs, nullptr, 0, &shapes[inputs], outputs, *engine.sizes) == 0);
}

void configure(IPluginV3OneBuild& build, Engine& engine, Shapes least, Shapes largest) {
  const int inputs = engine.inputs, outputs = build.getNbOutputs();
  const auto lows = engine.tensors_for(least), highs = engine.tensors_for(largest);
  std::vector<DynamicPluginTensorDesc> ranges;
  for (int i = 0; i < inputs + outputs; ++i) {
    Dims& dims =
        ranges.emplace_back(DynamicPluginTensorDesc{lows[i], lows[i].dims, highs[i].dims, highs[i].dims}).desc.dims;
    for (int axis = 0; axis < dims.nbDims; ++axis)
      if (dims.d[axis] != highs[i].dims.d[axis]) dims.d[axis] = -1;
  }
  for (int i = 0; i < inputs + outputs; ++i) {
    auto other = ranges;
    other[i].desc.format = TensorFormat::kHWC8;
    EXPECT(build.supportsFormatCombination(i, ranges.data(), inputs, outputs));
    EXPECT(!build.supportsFormatCombination(i, other.data(), inputs, outputs));
  }
  EXPECT(build.getNbTactics() == 0 && build.getFormatCombinationLimit() > 0 && !build.getTimingCacheID());
  EXPECT(build.configurePlugin(ranges.data(), inputs, &ranges[inputs], outputs) == 0);
  engine.workspace_bytes = build.getWorkspaceSize(ranges.data(), inputs, &ranges[inputs], outputs);
}

}  // namespace

extern "C" {

// Returns null, or the expectation that failed.
const char* host_build(const char* library, const char* op, const int32_t* program, int32_t words, Shapes least,
                       Shapes largest, int inputs, Engine** result) try {
  auto engine = std::make_unique<Engine>(Engine{inputs});
  IPluginCreatorV3One& creator = creator_of(library, op);
  EXPECT(creator.getFieldNames()->nbFields == 1);
  PluginField field(creator.getFieldNames()->fields[0].name, program, PluginFieldType::kINT32, words);
  const PluginFieldCollection fields{1, &field};

  std::unique_ptr<IPluginV3> plugin(creator.createPlugin("layer", &fields, TensorRTPhase::kBUILD));
  EXPECT(plugin);
  plugin.reset(plugin->clone());
  auto& core = capability<IPluginV3OneCore>(*plugin, PluginCapabilityType::kCORE, "PLUGIN_V3ONE_CORE");
  EXPECT(!std::strcmp(core.getPluginName(), op) && !std::strcmp(core.getPluginVersion(), creator.getPluginVersion()));
  EXPECT(!std::strcmp(core.getPluginNamespace(), creator.getPluginNamespace()));
  auto& build = capability<IPluginV3OneBuild>(*plugin, PluginCapabilityType::kBUILD, "PLUGIN_V3ONE_BUILD");
  add_outputs(build, *engine, least);
  configure(build, *engine, least, largest);

  // In an engine the fields outlive the plugin that gave them, need not be aligned, and are gone after loading.
  const PluginFieldCollection* saved = runtime_of(*plugin).getFieldsToSerialize();
  EXPECT(saved->nbFields == 1 && saved->fields[0].type == PluginFieldType::kINT32);
  const std::string name = saved->fields[0].name;
  std::string bytes = " " + std::string(static_cast<const char*>(saved->fields[0].data), 4 * saved->fields[0].length);
  field = {name.c_str(), &bytes[1], PluginFieldType::kINT32, saved->fields[0].length};
  plugin.reset();
  plugin.reset(creator.createPlugin("layer", &fields, TensorRTPhase::kRUNTIME));
  bytes.assign(bytes.size(), '\xFF');
  EXPECT(plugin && runtime_of(*plugin).setTactic(0) == 0);
  engine->attached.reset(runtime_of(*plugin).attachToContext(nullptr));
  EXPECT(engine->attached && engine->attached.get() != plugin.get());
  *result = engine.release();
  return nullptr;
} catch (const std::exception& error) {
  static std::string message;
  return (message = error.what()).c_str();
}

Engine* host_another_context(const Engine* engine) {
  Engine* other = new Engine(*engine);
  other->attached.reset(runtime_of(*engine->attached).attachToContext(nullptr));
  return other;
}

size_t host_workspace_bytes(const Engine* engine) { return engine->workspace_bytes; }

const PluginTensorDesc* host_tensor(const Engine* engine, int index) { return &engine->current.at(index); }

int host_set_shapes(Engine* engine, Shapes inputs) {
  engine->current = engine->tensors_for(inputs);
  const PluginTensorDesc* all = engine->current.data();
  return runtime_of(*engine->attached)
      .onShapeChange(all, engine->inputs, all + engine->inputs, engine->current.size() - engine->inputs);
}

int host_enqueue(Engine* engine, void* const* buffers, void* workspace, cudaStream_t stream) {
  const PluginTensorDesc* all = engine->current.data();
  return runtime_of(*engine->attached)
      .enqueue(all, all + engine->inputs, buffers, buffers + engine->inputs, workspace, stream);
}

void host_free(Engine* engine) { delete engine; }

}  // extern "C"
