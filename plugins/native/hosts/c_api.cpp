// The executor's C interface, which the `native` backend calls. A function returns null, or a message that lasts until
// the thread's next failure.
#include <string>

#include "cpu/kernels.h"
#include "executor/executor.h"
#include "executor/replay.h"
#include "staging/copy.h"

namespace {

template <class Action>
const char* guarded(Action action) noexcept {
  thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

using bnnrt::Executor;
using bnnrt::Replay;

extern "C" {

const char* bnnrt_open(const int32_t* words, size_t count, Executor** executor) {
  return guarded([&] { *executor = new Executor({words, words + count}); });
}

void bnnrt_close(Executor* executor) { delete executor; }

const char* bnnrt_load(const Executor* executor, bnnrt::cuda::Stream stream) {
  return guarded([&] { executor->load(stream); });
}

const char* bnnrt_enqueue(const Executor* executor, int batch, const void* const* inputs, void* const* outputs,
                          void* workspace, bnnrt::cuda::Stream stream) {
  return guarded([&] { executor->enqueue(executor->program().sizes_of(batch), inputs, outputs, workspace, stream); });
}

const char* bnnrt_open_replay(const Executor* executor, int batch, Replay** replay) {
  return guarded([&] { *replay = new Replay(*executor, executor->program().sizes_of(batch)); });
}

// For a program whose sizes vary. `shapes` has each input's number of axes, and then those, from the batch on.
const char* bnnrt_open_shaped(const Executor* executor, const int64_t* shapes, Replay** replay) {
  return guarded([&] {
    const bnnrt::Program& program = executor->program();
    std::vector<bnnrt::TensorType> given;
    for (const bnnrt::Sample& input : program.inputs) {
      given.push_back({input.element, {shapes + 1, shapes + 1 + *shapes}});
      shapes += 1 + *shapes;
    }
    given.push_back({bnnrt::Element::kInt32, {program.constant_words}});
    *replay = new Replay(*executor, program.sizes_of(given));
  });
}

void bnnrt_close_replay(Replay* replay) { delete replay; }

const char* bnnrt_replay(Replay* replay, const void* const* inputs, void* const* outputs, void* workspace,
                         bnnrt::cuda::Stream stream) {
  return guarded([&] { replay->enqueue(inputs, outputs, workspace, stream); });
}

const char* bnnrt_copy(void* to, const void* from, size_t bytes, int threads) {
  return guarded([&] { bnnrt::copy_together(to, from, bytes, threads); });
}

const char* bnnrt_cpu_kernels(const char** name) {
  return guarded([&] { *name = bnnrt::cpu_kernels().name; });
}

}  // extern "C"
