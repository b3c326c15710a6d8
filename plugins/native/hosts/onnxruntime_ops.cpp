// The adapter for ONNX Runtime. Portable nodes run on its CPU provider and compiled ones on its CUDA provider.
// Inputs and outputs are variadic and of mixed types, so the model's own value_info gives the outputs' types.
#include <algorithm>
#include <atomic>
#include <climits>
#include <string>

#include "cpu/cpu_layer.h"
#include "cpu/half.h"
#include "executor/executor.h"
#include "hosts/onnxruntime_abi.h"

namespace bnnrt {
namespace {

// ONNX Runtime's interface, with failures as exceptions.
class Host {
 public:
  explicit Host(const ort::Api* api) : api_(api) {}

  const ort::Api* operator->() const { return api_; }

  void check(OrtStatus* status) const {
    if (!status) return;
    const std::string message = api_->GetErrorMessage(status);
    api_->ReleaseStatus(status);
    fail(message);
  }

  bool succeeded(OrtStatus* status) const {
    api_->ReleaseStatus(status);
    return !status;
  }

  template <class Action>
  OrtStatus* guarded(const std::string& subject, Action action) const noexcept {
    try {
      action();
      return nullptr;
    } catch (const std::exception& error) {
      return api_->CreateStatus(ort::kFail, (subject + ": " + error.what()).c_str());
    }
  }

  Tensor tensor(const OrtValue* value) const {
    require(value, "an input or output is missing");
    OrtTensorTypeAndShapeInfo* info;
    check(api_->GetTensorTypeAndShape(value, &info));
    const std::shared_ptr<void> release(info, [&](auto* owned) { api_->ReleaseTensorTypeAndShapeInfo(owned); });
    int element;
    size_t rank;
    check(api_->GetTensorElementType(info, &element));
    check(api_->GetDimensionsCount(info, &rank));
    Tensor tensor{{Element(element), std::vector<int64_t>(rank)}, nullptr};
    check(api_->GetDimensions(info, tensor.shape.data(), rank));
    check(api_->GetTensorMutableData(const_cast<OrtValue*>(value), &tensor.data));
    return tensor;
  }

  std::vector<Tensor> inputs(const OrtKernelContext* context, size_t count) const {
    std::vector<Tensor> tensors;
    for (size_t i = 0; i < count; ++i) {
      const OrtValue* value;
      check(api_->KernelContext_GetInput(context, i, &value));
      tensors.push_back(tensor(value));
    }
    return tensors;
  }

  std::vector<Tensor> outputs(OrtKernelContext* context, const std::vector<TensorType>& types) const {
    std::vector<Tensor> tensors;
    for (const TensorType& type : types) {
      OrtValue* value;
      check(api_->KernelContext_GetOutput(context, tensors.size(), type.shape.data(), type.shape.size(), &value));
      tensors.push_back(tensor(value));
    }
    return tensors;
  }

 private:
  const ort::Api* api_;
};

std::vector<void*> buffers_of(const std::vector<Tensor>& outputs, const std::vector<TensorType>& types) {
  std::vector<void*> buffers;
  for (const Tensor& output : outputs) {
    const size_t index = buffers.size();
    require(output.element == types[index].element, "the model declares the wrong type for output ", index);
    buffers.push_back(output.data);
  }
  return buffers;
}

// ONNX Runtime's CPU provider computes most float16 nodes in float32, and widens the tensors of one of ours that lies
// among them too. These are those tensors as the layer has them.
class Halves {
 public:
  Tensor input(const Tensor& given, Element element) {
    const Tensor own = stand_in(given, element);
    if (own.data != given.data)
      std::transform(floats(given), floats(given) + product(given.shape), halves(own), to_half);
    return own;
  }

  Tensor stand_in(const Tensor& given, Element element) {
    if (element != Element::kFloat16 || given.element != Element::kFloat32) return given;
    return {{element, given.shape}, storage_.emplace_back(product(given.shape)).data()};
  }

  static void copy_out(const Tensor& own, const Tensor& given) {
    if (own.data != given.data) std::transform(halves(own), halves(own) + product(own.shape), floats(given), from_half);
  }

 private:
  static float* floats(const Tensor& tensor) { return static_cast<float*>(tensor.data); }
  static uint16_t* halves(const Tensor& tensor) { return static_cast<uint16_t*>(tensor.data); }

  std::vector<std::vector<uint16_t>> storage_;
};

// A node, as it is known when its kernel is created.
struct Node {
  Host host;
  const OrtKernelInfo* info;
  const char* op;

  std::string title() const {
    size_t size = 0;
    host.succeeded(host->KernelInfo_GetNodeName(info, nullptr, &size));
    std::string name(size, '\0');
    host.succeeded(host->KernelInfo_GetNodeName(info, name.data(), &size));
    return std::string("bnnrt ") + op + " '" + name.c_str() + "'";
  }

  std::vector<int64_t> integers(const char* name) const {
    size_t size = 0;
    if (!host.succeeded(host->KernelInfoGetAttributeArray_int64(info, name, nullptr, &size))) return {};
    std::vector<int64_t> fields(size);
    host.check(host->KernelInfoGetAttributeArray_int64(info, name, fields.data(), &size));
    return fields;
  }

  std::optional<std::vector<int32_t>> program() const {
    OrtAllocator* allocator;
    OrtValue* value;
    host.check(host->GetAllocatorWithDefaultOptions(&allocator));
    if (!host.succeeded(host->KernelInfoGetAttribute_tensor(info, "program", allocator, &value))) return std::nullopt;
    const std::shared_ptr<void> release(value, [&](auto* owned) { host->ReleaseValue(owned); });
    const Tensor tensor = host.tensor(value);
    require(tensor.element == Element::kInt32, "attribute 'program' is not int32");
    const auto* words = static_cast<const int32_t*>(tensor.data);
    return std::vector(words, words + product(tensor.shape));
  }

  size_t input_count() const {
    size_t count;
    host.check(host->KernelInfo_GetInputCount(info, &count));
    return count;
  }

  void require_outputs(size_t expected) const {
    size_t count;
    host.check(host->KernelInfo_GetOutputCount(info, &count));
    require(count == expected, "the node has ", count, " outputs, not ", expected);
  }

  std::vector<Tensor> constants(size_t first) const {
    require(first <= input_count(), "the node has too few inputs");
    std::vector<Tensor> tensors;
    for (size_t i = first; i < input_count(); ++i) {
      int constant = 0;
      const OrtValue* value;
      host.check(host->KernelInfoGetConstantInput_tensor(info, i, &constant, &value));
      require(constant, "input ", i, " must be an initializer that is not also a graph input");
      tensors.push_back(host.tensor(value));
    }
    return tensors;
  }
};

struct Kernel {
  explicit Kernel(const Node& node) : host(node.host), title(node.title()) {}
  virtual ~Kernel() = default;
  virtual void compute(OrtKernelContext* context) const = 0;

  Host host;
  std::string title;
};

class CpuKernel final : public Kernel {
 public:
  explicit CpuKernel(const Node& node)
      : Kernel(node),
        layer_(parse(node)),
        count_(layer_.operands().size()),
        cpu_layer_(layer_, node.constants(count_)) {}

  void compute(OrtKernelContext* context) const override {
    std::vector<Tensor> operands = host.inputs(context, count_);
    layer_.varies ? run(context, layer_.sized(operands), operands) : run(context, layer_, operands);
  }

 private:
  static Layer parse(const Node& node) {
    require(!node.program(), "a compiled model needs the CUDA provider; on the CPU, run the converted model");
    Layer layer(node.op, [&](const char* name) { return node.integers(name); });
    node.require_outputs(layer.results(0).size());
    return layer;
  }

  void run(OrtKernelContext* context, const Layer& layer, std::vector<Tensor>& operands) const {
    Halves halves;
    const std::vector<Port> ports = layer.operands();
    const int64_t batch = operands[0].shape.empty() ? 0 : operands[0].shape[0];
    for (size_t i = 0; i < ports.size(); ++i) {
      operands[i] = halves.input(operands[i], ports[i].element());
      require_samples(operands[i], i, batch, ports[i].element(), ports[i].elements());
    }
    const std::vector<TensorType> types = layer.results(batch);
    const std::vector<Tensor> given = host.outputs(context, types);
    std::vector<Tensor> results;
    for (size_t i = 0; i < types.size(); ++i) results.push_back(halves.stand_in(given[i], types[i].element));
    cpu_layer_.run(layer, operands, buffers_of(results, types), batch,
                   [&](size_t count, const std::function<void(size_t)>& body) { parallel_for(context, count, body); });
    for (size_t i = 0; i < types.size(); ++i) Halves::copy_out(results[i], given[i]);
  }

  void parallel_for(OrtKernelContext* context, size_t count, const std::function<void(size_t)>& body) const {
    struct Job {
      const std::function<void(size_t)>& body;
      std::atomic<bool> starved{false};
    } job{body};
    const auto task = [](void* opaque, size_t index) {
      auto& job = *static_cast<Job*>(opaque);
      try {
        job.body(index);
      } catch (const std::bad_alloc&) {  // nothing may unwind through the host's threads
        job.starved = true;
      }
    };
    host.check(host->KernelContext_ParallelFor(context, +task, count, size_t(0), &job));
    require(!job.starved, "out of memory");
  }

  Layer layer_;
  size_t count_;  // of its operands
  CpuLayer cpu_layer_;
};

// The node's last output is its workspace: that way ONNX Runtime owns the memory, and keeps it for the stream's work.
class CudaKernel final : public Kernel {
 public:
  explicit CudaKernel(const Node& node) : Kernel(node), executor_(words(node)), input_count_(node.input_count()) {
    node.require_outputs(executor_.program().outputs.size() + 1);
  }

  void compute(OrtKernelContext* context) const override {
    const Program& program = executor_.program();
    const std::vector<Tensor> given = host.inputs(context, input_count_);
    const Sizes run = program.sizes_of({given.begin(), given.end()});
    std::vector<const void*> inputs;
    for (const Tensor& tensor : given) inputs.push_back(tensor.data);

    std::vector<TensorType> types;
    for (const Sample& output : program.outputs) types.push_back(output.at(run));
    types.push_back({Element::kInt32, {ceil_div(program.workspace_bytes(run), 4)}});
    const std::vector<void*> outputs = buffers_of(host.outputs(context, types), types);
    void* stream;
    host.check(host->KernelContext_GetGPUComputeStream(context, &stream));
    executor_.enqueue(run, inputs.data(), outputs.data(), outputs.back(), static_cast<cuda::Stream>(stream));
  }

 private:
  static std::vector<int32_t> words(const Node& node) {
    auto program = node.program();
    require(program.has_value(), "the model has no GPU code yet: run `bnnrt compile` on it, or use the CPU provider");
    return std::move(*program);
  }

  Executor executor_;
  size_t input_count_;
};

struct Op : ort::CustomOp {
  Op(const char* name, bool on_gpu) : CustomOp{}, name(name), on_gpu(on_gpu) {
    version = ort::kApiVersion;
    GetName = [](const CustomOp* op) { return static_cast<const Op*>(op)->name; };
    GetExecutionProviderType = [](const CustomOp* op) {
      return static_cast<const Op*>(op)->on_gpu ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    GetInputTypeCount = GetOutputTypeCount = [](const CustomOp*) -> size_t { return 1; };
    GetInputType = GetOutputType = [](const CustomOp*, size_t) { return ort::kUndefinedElement; };
    GetInputCharacteristic = GetOutputCharacteristic = [](const CustomOp*, size_t) { return ort::kVariadic; };
    GetInputMemoryType = [](const CustomOp*, size_t) { return ort::kDefaultMemory; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = GetStartVersion = [](const CustomOp*) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](const CustomOp*) { return 0; };
    GetEndVersion = [](const CustomOp*) { return INT_MAX; };
    CreateKernelV2 = create;
    KernelComputeV2 = [](void* opaque, OrtKernelContext* context) {
      const auto& kernel = *static_cast<const Kernel*>(opaque);
      return kernel.host.guarded(kernel.title, [&] { kernel.compute(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }

  static OrtStatus* create(const CustomOp* base, const ort::Api* api, const OrtKernelInfo* info, void** kernel) {
    const Op& op = *static_cast<const Op*>(base);
    const Node node{Host(api), info, op.name};
    return node.host.guarded(node.title(), [&] {
      *kernel = op.on_gpu ? static_cast<Kernel*>(new CudaKernel(node)) : static_cast<Kernel*>(new CpuKernel(node));
    });
  }

  const char* name;
  bool on_gpu;
};

// Sessions keep pointers to the domain and its ops, so one of each serves the whole process.
OrtCustomOpDomain* create_domain(const Host& host) {
  static std::vector<Op> ops;
  for (const char* name : kOps)
    for (bool on_gpu : {false, true}) ops.emplace_back(name, on_gpu);
  OrtCustomOpDomain* domain;
  host.check(host->CreateCustomOpDomain(kDomain, &domain));
  for (const Op& op : ops) host.check(host->CustomOpDomain_Add(domain, &op));
  return domain;
}

}  // namespace
}  // namespace bnnrt

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const bnnrt::ort::ApiBase* base) {
  using namespace bnnrt;
  const ort::Api* api = base->GetApi(ort::kApiVersion);
  if (!api) return base->GetApi(1)->CreateStatus(ort::kFail, "bnnrt needs ONNX Runtime 1.17 or later");
  const Host host(api);
  return host.guarded("bnnrt", [&] {
    static OrtCustomOpDomain* const domain = create_domain(host);
    host.check(host->AddCustomOpDomain(options, domain));
  });
}
