#include "executor/replay.h"

#include <algorithm>
#include <cstring>

namespace bnnrt {

using cuda::check;
using cuda::driver;

namespace {

constexpr int kPlainRuns = 3;       // before a graph is made, which one run would not repay
constexpr size_t kFewestCalls = 4;  // that a graph launches sooner

bool is_capturing(cuda::Stream stream) {
  int status;
  check(driver().capture_status(stream, &status), "querying the stream");
  return status != 0;
}

// Kernels in clusters are those of large batches.
bool suit_a_graph(const std::vector<Call>& calls) {
  return calls.size() >= kFewestCalls &&
         std::none_of(calls.begin(), calls.end(), [](const Call& call) { return call.in_clusters; });
}

cuda::KernelNode node_of(const Call& call, void** parameters) {
  const auto &grid = call.config.grid, &block = call.config.block;
  return {call.function,
          {grid[0], grid[1], grid[2]},
          {block[0], block[1], block[2]},
          call.config.shared_bytes,
          parameters,
          nullptr,
          nullptr,
          nullptr};
}

}  // namespace

// Built node by node: while a stream captures, another thread's wait for the whole GPU would fail.
class Replay::Graph {
 public:
  explicit Graph(std::vector<Call> calls) : calls_(std::move(calls)), nodes_(calls_.size()) {
    cuda::Graph graph;
    check(driver().create_graph(&graph, 0), "making a graph");
    graph_.reset(graph);
    for (size_t i = 0; i < calls_.size(); ++i) {
      auto parameters = calls_[i].parameters();
      const cuda::KernelNode node = node_of(calls_[i], parameters.data());
      const bool overlaps = calls_[i].overlaps_previous(), waits = i > 0 && !overlaps;
      check(driver().add_kernel(&nodes_[i], graph, waits ? &nodes_[i - 1] : nullptr, waits, &node),
            "adding a kernel to a graph");
      if (overlaps)
        check(driver().add_edges(graph, &nodes_[i - 1], &nodes_[i], &cuda::kProgrammaticEdge, 1),
              "ordering a graph's kernels");
    }
    cuda::GraphExec instance;
    check(driver().instantiate(&instance, graph, 0), "instantiating a graph");
    instance_.reset(instance);
  }

  // Updates only the kernels whose addresses have changed. That leaves the runs already enqueued as they were.
  void launch(std::vector<Call>& calls, cuda::Stream stream) {
    for (size_t i = 0; i < calls.size(); ++i) {
      Arguments &held = calls_[i].arguments, &wanted = calls[i].arguments;
      if (std::memcmp(held.pointers, wanted.pointers, sizeof held.pointers) == 0) continue;
      auto parameters = calls[i].parameters();
      const cuda::KernelNode node = node_of(calls[i], parameters.data());
      check(driver().update_kernel(instance_.get(), nodes_[i], &node), "updating a graph");
      held = wanted;
    }
    check(driver().launch_graph(instance_.get(), stream), "launching a graph");
  }

 private:
  std::vector<Call> calls_;
  std::vector<cuda::GraphNode> nodes_;
  std::unique_ptr<cuda::GraphHandle, cuda::Result (*)(cuda::Graph)> graph_{nullptr, driver().destroy_graph};
  std::unique_ptr<cuda::GraphExecHandle, cuda::Result (*)(cuda::GraphExec)> instance_{nullptr,
                                                                                      driver().destroy_instance};
};

Replay::Replay(const Executor& executor, Sizes run) : executor_(executor), run_(std::move(run)) {}
Replay::~Replay() = default;

void Replay::enqueue(const void* const* inputs, void* const* outputs, void* workspace, cuda::Stream stream) {
  const std::lock_guard lock(mutex_);
  if (plain_runs_ < kPlainRuns || !run_.batch || !executor_.are_aligned(inputs, outputs) || is_capturing(stream)) {
    executor_.enqueue(run_, inputs, outputs, workspace, stream);
    plain_runs_ = std::min(plain_runs_ + 1, kPlainRuns);
    return;
  }
  std::vector<Call> calls = executor_.calls(run_, inputs, outputs, workspace, stream);
  if (!graph_ && suit_a_graph(calls)) graph_ = std::make_unique<Graph>(calls);
  if (graph_) return graph_->launch(calls, stream);
  for (const Call& call : calls) call.launch();
}

}  // namespace bnnrt
