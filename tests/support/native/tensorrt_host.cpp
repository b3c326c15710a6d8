// Makes the calls that TensorRT makes on a plugin, from building to running. It is compiled against NVIDIA's headers
// and the library against ours, so a method out of order fails here. tests/hosts/test_tensorrt_host.py drives it.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstring>
#include <deque>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

using namespace nvinfer1;

#define EXPECT(condition) \
  if (!(condition)) throw std::runtime_error(#condition)

namespace {

constexpr int64_t kBatch = -1;

struct Size final : IDimensionExpr {
  explicit Size(int64_t value) : value(value) {}
  int64_t value;
};

class Sizes final : public IExprBuilder {
 public:
  Sizes() { mImpl = &pool_; }

 private:
  struct Pool final : apiv::VExprBuilder {
    const IDimensionExpr* constant(int64_t value) override { return &sizes.emplace_back(value); }
    const IDimensionExpr* operation(DimensionOperation, const IDimensionExpr&, const IDimensionExpr&) override {
      std::abort();
    }
    const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&, const IDimensionExpr&) override {
      std::abort();
    }
    std::deque<Size> sizes;
  } pool_;
};

struct Engine {
  std::vector<PluginTensorDesc> tensors;  // the inputs, then the outputs
  std::vector<PluginTensorDesc> current;  // at the last batch
  int inputs;
  size_t workspace_bytes;
  std::unique_ptr<IPluginV3> attached;
};

PluginTensorDesc at_batch(PluginTensorDesc tensor, int64_t batch) {
  if (tensor.dims.d[0] == kBatch) tensor.dims.d[0] = batch;
  return tensor;
}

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

void add_outputs(IPluginV3OneBuild& build, Engine& engine) {
  const int inputs = engine.inputs, outputs = build.getNbOutputs();
  Sizes sizes;
  std::vector<DataType> types(inputs + outputs);
  std::vector<DimsExprs> shapes(inputs + outputs);
  for (int i = 0; i < inputs; ++i) {
    types[i] = engine.tensors[i].type;
    shapes[i].nbDims = engine.tensors[i].dims.nbDims;
    for (int axis = 0; axis < shapes[i].nbDims; ++axis)
      shapes[i].d[axis] = sizes.constant(engine.tensors[i].dims.d[axis]);
  }
  EXPECT(build.getOutputDataTypes(&types[inputs], outputs, types.data(), inputs) == 0);
  EXPECT(build.getOutputShapes(shapes.data(), inputs, nullptr, 0, &shapes[inputs], outputs, sizes) == 0);
  for (int i = inputs; i < inputs + outputs; ++i) {
    Dims dims{shapes[i].nbDims, {}};
    for (int axis = 0; axis < dims.nbDims; ++axis) dims.d[axis] = static_cast<const Size*>(shapes[i].d[axis])->value;
    engine.tensors.push_back({dims, types[i], TensorFormat::kLINEAR, 1});
  }
}

void configure(IPluginV3OneBuild& build, Engine& engine, int64_t max_batch) {
  const int inputs = engine.inputs, outputs = build.getNbOutputs();
  std::vector<DynamicPluginTensorDesc> ranges;
  for (const PluginTensorDesc& t : engine.tensors)
    ranges.push_back({t, at_batch(t, 1).dims, at_batch(t, max_batch).dims, at_batch(t, 2).dims});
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
const char* host_build(const char* library, const char* op, const int32_t* program, int32_t words,
                       const PluginTensorDesc* inputs, int input_count, int64_t max_batch, Engine** result) try {
  auto engine = std::make_unique<Engine>(Engine{{inputs, inputs + input_count}, {}, input_count, 0, nullptr});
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
  add_outputs(build, *engine);
  configure(build, *engine, max_batch);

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
  EXPECT(engine->attached && engine->attached != plugin);
  *result = engine.release();
  return nullptr;
} catch (const std::exception& error) {
  static std::string message;
  return (message = error.what()).c_str();
}

Engine* host_another_context(const Engine* engine) {
  std::unique_ptr<IPluginV3> attached(runtime_of(*engine->attached).attachToContext(nullptr));
  return new Engine{engine->tensors, {}, engine->inputs, engine->workspace_bytes, std::move(attached)};
}

size_t host_workspace_bytes(const Engine* engine) { return engine->workspace_bytes; }

const PluginTensorDesc* host_tensor(const Engine* engine, int index) { return &engine->current.at(index); }

int host_set_batch(Engine* engine, int64_t batch) {
  engine->current.clear();
  for (const PluginTensorDesc& tensor : engine->tensors) engine->current.push_back(at_batch(tensor, batch));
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
