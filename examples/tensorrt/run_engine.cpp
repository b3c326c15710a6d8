// Runs an engine of `bnnrt build` in its first profile, and prints a line of its output for each sample.
// The engine has one float32 input, of which only the batch varies, and one float32 output. SAMPLES holds the input
// raw, as NumPy's `tofile` writes it. Give LIBBNNRT only if the engine was built with `--plugin-library separate`.
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

struct Logger : nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "%s\n", message);
  }
};

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

std::vector<char> read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  require(file.good(), path + " cannot be read");
  return {std::istreambuf_iterator<char>(file), {}};
}

size_t sample_elements(const nvinfer1::Dims& shape) {
  size_t elements = 1;
  for (int axis = 1; axis < shape.nbDims; ++axis) {
    require(shape.d[axis] > 0, "only the batch may vary");
    elements *= shape.d[axis];
  }
  return elements;
}

std::shared_ptr<void> device_memory(size_t bytes) {
  void* address;
  check(cudaMalloc(&address, bytes));
  return {address, cudaFree};
}

}  // namespace

int main(int argc, char** argv) try {
  require(argc == 3 || argc == 4, "usage: run_engine ENGINE SAMPLES [LIBBNNRT]");
  const std::vector<char> plan = read(argv[1]), samples = read(argv[2]);

  check(cudaSetDevice(0));  // without a GPU, TensorRT may hand out a runtime that crashes
  static Logger logger;     // TensorRT may use it until the process ends
  const std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
  require(bool(runtime), "TensorRT did not start");
  if (argc == 4) require(runtime->getPluginRegistry().loadLibrary(argv[3]), "the library did not load");
  // The engine may hold the library, or a runtime if it is version-compatible, so it must be one that you trust.
  runtime->setEngineHostCodeAllowed(true);
  const std::unique_ptr<nvinfer1::ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
  require(engine && engine->getNbIOTensors() == 2, "the file is no engine of one input and one output");
  const std::unique_ptr<nvinfer1::IExecutionContext> context(engine->createExecutionContext());
  require(bool(context), "TensorRT made no context");

  const char *input_name = engine->getIOTensorName(0), *output_name = engine->getIOTensorName(1);
  for (const char* name : {input_name, output_name})
    require(engine->getTensorDataType(name) == nvinfer1::DataType::kFLOAT, std::string(name) + " is not float32");
  nvinfer1::Dims shape = engine->getTensorShape(input_name);
  const size_t sample_bytes = sizeof(float) * sample_elements(shape);
  require(samples.size() % sample_bytes == 0, "the file does not hold whole samples");
  shape.d[0] = samples.size() / sample_bytes;
  require(context->setInputShape(input_name, shape), "the batch is outside the engine's first profile");

  const nvinfer1::Dims output_shape = context->getTensorShape(output_name);
  require(output_shape.nbDims > 0 && output_shape.d[0] == shape.d[0], "the output has no row for each sample");
  const size_t width = sample_elements(output_shape);
  std::vector<float> values(shape.d[0] * width);
  const size_t output_bytes = sizeof(float) * values.size();
  const auto input = device_memory(samples.size()), output = device_memory(output_bytes);
  require(context->setTensorAddress(input_name, input.get()) && context->setTensorAddress(output_name, output.get()),
          "TensorRT refused the memory");

  const cudaStream_t stream = cudaStreamPerThread;
  check(cudaMemcpyAsync(input.get(), samples.data(), samples.size(), cudaMemcpyHostToDevice, stream));
  require(context->enqueueV3(stream), "the engine did not run");
  check(cudaMemcpyAsync(values.data(), output.get(), output_bytes, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  for (size_t i = 0; i < values.size(); ++i) std::printf("%.9g%c", values[i], (i + 1) % width ? ' ' : '\n');
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
