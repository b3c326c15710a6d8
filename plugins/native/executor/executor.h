// Runs a program on a host's stream, in the host's memory. Every host goes through this one class.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>

#include "executor/driver.h"
#include "executor/program.h"

namespace bnnrt {

// Every kernel takes a prefix of this: see Arguments in plugins/cuda/layer.cuh.
struct Arguments {
  int batch;
  const void* pointers[Launch::kMaxPointers];
};

// A general kernel's second parameter is a list of these: see plugins/cuda/size.cuh.
struct Divisor {
  explicit Divisor(uint32_t value);

  uint32_t value, multiplier, shift = 0;
};

// A launch with its batch and its addresses.
struct Call {
  cuda::Function function;
  cuda::LaunchConfig config;
  Arguments arguments;
  std::vector<Divisor> sizes;
  bool in_clusters;

  std::array<void*, 2> parameters() const {
    return {const_cast<Arguments*>(&arguments), const_cast<Divisor*>(sizes.data())};
  }
  bool overlaps_previous() const { return config.attribute_count > 0; }
  void launch() const;
};

// Safe to share between threads, streams and contexts.
class Executor {
 public:
  // Touches no device.
  explicit Executor(std::vector<int32_t> words);
  ~Executor();

  const Program& program() const { return program_; }

  // Loads the code into the stream's context (for a null stream, the current one), unless it is there already.
  void load(cuda::Stream stream) const { loaded(stream); }

  // `inputs` ends with the constants. After load(), this only launches: it may be captured into a CUDA graph.
  // A tensor that is not aligned to 16 bytes goes through a copy, which is allocated in the order of the stream.
  void enqueue(const Sizes& run, const void* const* inputs, void* const* outputs, void* workspace,
               cuda::Stream stream) const;

  bool are_aligned(const void* const* inputs, void* const* outputs) const;
  // What enqueue() launches for aligned tensors.
  std::vector<Call> calls(const Sizes& run, const void* const* inputs, void* const* outputs, void* workspace,
                          cuda::Stream stream) const {
    return calls(loaded(stream), run, inputs, outputs, workspace, stream);
  }

 private:
  struct Loaded;
  const Loaded& loaded(cuda::Stream stream) const;
  std::vector<Call> calls(const Loaded& code, const Sizes& run, const void* const* inputs, void* const* outputs,
                          void* workspace, cuda::Stream stream) const;

  Program program_;
  mutable std::mutex mutex_;
  mutable std::map<cuda::Context, std::unique_ptr<Loaded>> contexts_;
};

}  // namespace bnnrt
