// Runs a converted model on ONNX Runtime's CPU provider, and prints a line of its first output for each sample.
// The model has one float32 input, of which only the batch varies. SAMPLES holds it raw, as NumPy's `tofile` writes it.
#include <onnxruntime_cxx_api.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: run_model LIBBNNRT CONVERTED SAMPLES");
  const Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(argv[1]);
  // That optimiser would quantise the float weights of a host's layer between two quantisers.
  options.AddConfigEntry("optimization.disable_specified_optimizers", "WeightBiasQuantization");
  Ort::Session session(environment, argv[2], options);

  std::vector<int64_t> shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  int64_t sample_bytes = sizeof(float);
  for (size_t axis = 1; axis < shape.size(); ++axis) {
    if (shape[axis] < 1) throw std::runtime_error("only the input's batch may vary");
    sample_bytes *= shape[axis];
  }
  const int64_t bytes = std::filesystem::file_size(argv[3]), batch = bytes / sample_bytes;
  if (!batch || bytes % sample_bytes) throw std::runtime_error("the file does not hold whole samples");
  shape.at(0) = batch;

  Ort::AllocatorWithDefaultOptions allocator;
  Ort::Value input = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  if (!std::ifstream(argv[3], std::ios::binary).read(static_cast<char*>(input.GetTensorMutableRawData()), bytes))
    throw std::runtime_error("the samples cannot be read");

  const auto from = session.GetInputNameAllocated(0, allocator), to = session.GetOutputNameAllocated(0, allocator);
  const char *input_name = from.get(), *output_name = to.get();
  const std::vector<Ort::Value> outputs = session.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, 1);

  const auto output = outputs[0].GetTensorTypeAndShapeInfo();
  if (output.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
    throw std::runtime_error("the output is not float32");
  const float* values = outputs[0].GetTensorData<float>();
  const size_t width = output.GetElementCount() / batch;
  for (size_t i = 0; i < batch * width; ++i) std::printf("%.9g%c", values[i], (i + 1) % width ? ' ' : '\n');
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
