#include "executor/executor.h"

#include <algorithm>
#include <climits>
#include <string>

namespace bnnrt {

using cuda::check;
using cuda::driver;

namespace {

int device_attribute(int attribute) {
  int device, value;
  check(driver().context_device(&device), "finding the GPU");
  check(driver().device_attribute(&value, attribute, device), "querying the GPU");
  return value;
}

void require_driver(const Program& program) {
  int version;
  check(driver().version(&version), "querying the driver");
  require(version / 1000 >= program.cuda, "the model was compiled with CUDA ", program.cuda,
          ", and this NVIDIA driver runs up to CUDA ", version / 1000, ".", version % 1000 / 10,
          ": upgrade the driver, or compile the converted model again with bnnrt's `cu12` extra");
}

// Only the very architecture serves: the tiles are sized for its shared memory.
const Target& target_for(const Program& program, int sm) {
  std::string held;
  for (const Target& target : program.targets) {
    if (target.sm == sm) return target;
    held += " sm_" + std::to_string(target.sm);
  }
  fail("this GPU is sm_", sm, " and the model holds code for", held, ": run `bnnrt compile --arch sm_", sm,
       "` on the converted model");
}

bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

size_t bytes_of(const Sample& sample, const Sizes& run) {
  return product(sample.at(run).shape) * element_bytes(sample.element);
}

// Aligned memory that stands in for a host's tensors. Triton's shared memory puts them wherever its client chooses.
class Copies {
 public:
  explicit Copies(cuda::Stream stream) : stream_(stream) {}
  Copies(const Copies&) = delete;
  ~Copies() {
    for (void* block : blocks_) driver().free(block, stream_);
  }

  void* allocate(size_t bytes) {
    void* block;
    check(driver().allocate(&block, bytes, stream_), "allocating an aligned copy");
    return blocks_.emplace_back(block);
  }

  void* copy(void* to, const void* from, size_t bytes) const {
    check(driver().copy(to, from, bytes, stream_), "copying a tensor that is not aligned");
    return to;
  }

 private:
  cuda::Stream stream_;
  std::vector<void*> blocks_;
};

}  // namespace

// A target's code in one context.
struct Executor::Loaded {
  struct Unload {
    cuda::Context context;
    void operator()(cuda::Module module) const {
      if (driver().push_context(context) != 0) return;  // the context is gone, and the module with it
      driver().unload_module(module);
      cuda::Context popped;
      driver().pop_context(&popped);
    }
  };

  // The context must be current.
  Loaded(const Program& program, cuda::Context context)
      : context(context),
        target(target_for(program, 10 * device_attribute(cuda::kComputeMajor) + device_attribute(cuda::kComputeMinor))),
        multiprocessors(device_attribute(cuda::kMultiprocessorCount)) {
    require_driver(program);
    for (std::string_view cubin : target.cubins) {
      cuda::Module module;
      check(driver().load_module(&module, std::string(cubin).c_str()), "loading a kernel");  // the copy is aligned
      modules.emplace_back(module, Unload{context});
      check(driver().module_function(&functions.emplace_back(), module, "bnnrt_kernel"), "finding a kernel");
    }
    for (const Launch& launch : target.launches)
      check(
          driver().set_function_attribute(functions[launch.kernel], cuda::kMaxDynamicSharedBytes, launch.shared_bytes),
          "reserving shared memory");
    cluster_heights.resize(functions.size());
    for (size_t i = 0; target.sm >= 90 && i < functions.size(); ++i)
      check(driver().function_attribute(&cluster_heights[i], cuda::kRequiredClusterHeight, functions[i]),
            "querying a kernel");
    for (const Launch& launch : target.launches) widest_grids.push_back(widest_grid(launch));
  }

  // A persistent kernel's blocks should all run at once. A cluster cannot span two of the GPU's groups of
  // multiprocessors, so clusters may leave some of those idle.
  int widest_grid(const Launch& launch) const {
    if (!launch.blocks_per_sm) return INT_MAX;
    int blocks = launch.blocks_per_sm * multiprocessors, cluster = cluster_heights[launch.kernel], clusters = 0;
    if (cluster > 1) {
      const cuda::LaunchConfig config{{1, unsigned(launch.grid_y), 1},
                                      {unsigned(launch.threads), 1, 1},
                                      unsigned(launch.shared_bytes),
                                      nullptr,
                                      nullptr,
                                      0};
      check(driver().active_clusters(&clusters, functions[launch.kernel], &config), "querying a kernel");
      blocks = std::min(blocks, clusters * cluster);
    }
    return std::max(1, blocks / launch.grid_y);
  }

  cuda::Context context;
  const Target& target;
  int multiprocessors;
  std::vector<std::unique_ptr<cuda::ModuleHandle, Unload>> modules;
  std::vector<cuda::Function> functions;
  std::vector<int> cluster_heights;  // of each function
  std::vector<int> widest_grids;     // of each launch
};

Executor::Executor(std::vector<int32_t> words) : program_(std::move(words)) {}
Executor::~Executor() = default;

const Executor::Loaded& Executor::loaded(cuda::Stream stream) const {
  cuda::Context context;
  check(driver().stream_context(stream, &context), "finding the stream's CUDA context");
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Loaded>& slot = contexts_[context];
  if (!slot) {
    const cuda::ContextScope scope(context);
    slot = std::make_unique<Loaded>(program_, context);
  }
  return *slot;
}

void Executor::enqueue(const Sizes& run, const void* const* inputs, void* const* outputs, void* workspace,
                       cuda::Stream stream) const {
  if (run.batch == 0) return;
  const Loaded& code = loaded(stream);
  const cuda::ContextScope scope(code.context);
  const auto launch = [&](const void* const* reads, void* const* writes) {
    for (const Call& call : calls(code, run, reads, writes, workspace, stream)) call.launch();
  };
  if (are_aligned(inputs, outputs)) return launch(inputs, outputs);

  const size_t input_count = program_.inputs.size(), output_count = program_.outputs.size();
  Copies copies(stream);
  std::vector<const void*> reads(inputs, inputs + input_count + 1);
  std::vector<void*> writes(outputs, outputs + output_count);
  for (size_t i = 0; i < input_count; ++i)
    if (const size_t bytes = bytes_of(program_.inputs[i], run); !is_aligned(inputs[i]))
      reads[i] = copies.copy(copies.allocate(bytes), inputs[i], bytes);
  for (size_t i = 0; i < output_count; ++i)
    if (!is_aligned(outputs[i])) writes[i] = copies.allocate(bytes_of(program_.outputs[i], run));
  launch(reads.data(), writes.data());
  for (size_t i = 0; i < output_count; ++i)
    if (writes[i] != outputs[i]) copies.copy(outputs[i], writes[i], bytes_of(program_.outputs[i], run));
}

bool Executor::are_aligned(const void* const* inputs, void* const* outputs) const {
  return std::all_of(inputs, inputs + program_.inputs.size(), is_aligned) &&
         std::all_of(outputs, outputs + program_.outputs.size(), is_aligned);
}

std::vector<Call> Executor::calls(const Loaded& code, const Sizes& run, const void* const* inputs, void* const* outputs,
                                  void* workspace, cuda::Stream stream) const {
  const auto at = [](const void* base, int64_t bytes) -> const void* {
    require(base && is_aligned(base), "a buffer is missing or not aligned to 16 bytes");
    return static_cast<const char*>(base) + bytes;
  };
  const auto resolve = [&](const Pointer& pointer) -> const void* {
    switch (pointer.space) {
      case Pointer::Space::kInput:
        return at(inputs[pointer.position.code], 0);
      case Pointer::Space::kOutput:
        return at(outputs[pointer.position.code], 0);
      case Pointer::Space::kConstants:
        return at(inputs[program_.inputs.size()], pointer.position.code);
      case Pointer::Space::kWorkspace:
        return at(workspace,
                  run.within(pointer.position, 0, run[program_.workspace_per_sample]) * round_up(run.batch, 8));
      default:
        return nullptr;
    }
  };

  // From sm_90 on, a kernel fetches its constants while the one before it drains. The first may not: what ran before
  // it is the host's, and could be writing those constants.
  static cuda::LaunchAttribute overlap{cuda::kProgrammaticStreamSerialization, {1}};
  const bool overlaps = code.target.sm >= 90 && driver().overlaps_launches();
  std::vector<Call> calls;
  calls.reserve(code.target.launches.size());
  for (const Launch& launch : code.target.launches) {
    if (!launch.takes(run)) continue;
    Arguments arguments{run.batch, {}};
    std::transform(launch.pointers.begin(), launch.pointers.end(), arguments.pointers, resolve);
    std::vector<Divisor> sizes;
    for (Field size : launch.sizes) sizes.emplace_back(run.within(size, 0, INT_MAX));
    const int64_t items = run.batch * run.within(launch.items, 1, INT_MAX);
    const int64_t blocks = std::min<int64_t>(ceil_div(items, run.within(launch.items_per_block, 1, INT_MAX)),
                                             code.widest_grids[&launch - code.target.launches.data()]);
    const cuda::LaunchConfig config{{unsigned(blocks), unsigned(launch.grid_y), 1},
                                    {unsigned(launch.threads), 1, 1},
                                    unsigned(launch.shared_bytes),
                                    stream,
                                    &overlap,
                                    overlaps && !calls.empty()};
    calls.push_back(
        {code.functions[launch.kernel], config, arguments, std::move(sizes), code.cluster_heights[launch.kernel] > 1});
  }
  return calls;
}

// Rounding the multiplier up adds under 1 / value to the quotient of a number below 2^31.
Divisor::Divisor(uint32_t value) : value(value) {
  while (uint64_t(1) << shift < value) ++shift;
  multiplier = value ? ceil_div(int64_t(1) << (31 + shift), value) : 0;
}

void Call::launch() const {
  check(driver().launch(&config, function, parameters().data(), nullptr), "launching a kernel");
}

}  // namespace bnnrt
