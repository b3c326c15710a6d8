// A small batch takes the GPU less time than its launches take the host, so it is launched as one CUDA graph.
#pragma once

#include "executor/executor.h"

namespace bnnrt {

// One batch and size of an executor's program. The stream's context must be current. Threads may share it, but its runs
// never overlap, so each stream should have its own.
class Replay {
 public:
  Replay(const Executor& executor, Sizes run);
  ~Replay();

  // As Executor::enqueue. The addresses may differ from run to run.
  void enqueue(const void* const* inputs, void* const* outputs, void* workspace, cuda::Stream stream);

 private:
  class Graph;

  const Executor& executor_;
  const Sizes run_;
  std::mutex mutex_;
  int plain_runs_ = 0;
  std::unique_ptr<Graph> graph_;
};

}  // namespace bnnrt
