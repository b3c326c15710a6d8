// The part of the CUDA driver's interface that the executor uses. libcuda is opened on first use, so the library
// loads on machines that have none.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bnnrt::cuda {

using Result = int;
using Context = struct ContextHandle*;
using Function = struct FunctionHandle*;
using Graph = struct GraphHandle*;
using GraphExec = struct GraphExecHandle*;
using GraphNode = struct GraphNodeHandle*;
using Module = struct ModuleHandle*;
using Stream = struct StreamHandle*;

inline constexpr int kMultiprocessorCount = 16, kComputeMajor = 75, kComputeMinor = 76;  // device attributes
inline constexpr int kMaxDynamicSharedBytes = 8, kRequiredClusterHeight = 12;            // function attributes
inline constexpr int kProgrammaticStreamSerialization = 6;                               // a launch attribute

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNode {
  Function function;
  unsigned grid[3], block[3], shared_bytes;
  void **parameters, **extra;
  void* kernel;
  Context context;
};

struct Edge {
  unsigned char from_port, to_port, type, reserved[5];
};

inline constexpr Edge kProgrammaticEdge{1, 0, 1, {}};

// A function of libcuda, which takes the type of the pointer that it initialises. Throws if a needed one is missing.
struct Symbol {
  enum Need { kNeeded, kOptional };

  explicit Symbol(const char* name, Need need = kNeeded);
  template <class Signature>
  operator Signature*() const {
    return reinterpret_cast<Signature*>(address);
  }
  void* address;
};

struct Driver {
  Result (*init)(unsigned flags) = Symbol("cuInit");
  Result (*version)(int*) = Symbol("cuDriverGetVersion");
  Result (*error_string)(Result, const char**) = Symbol("cuGetErrorString");
  Result (*stream_context)(Stream, Context*) = Symbol("cuStreamGetCtx");
  Result (*push_context)(Context) = Symbol("cuCtxPushCurrent_v2");
  Result (*pop_context)(Context*) = Symbol("cuCtxPopCurrent_v2");
  Result (*context_device)(int*) = Symbol("cuCtxGetDevice");
  Result (*device_attribute)(int* value, int attribute, int device) = Symbol("cuDeviceGetAttribute");
  Result (*load_module)(Module*, const void* image) = Symbol("cuModuleLoadData");
  Result (*unload_module)(Module) = Symbol("cuModuleUnload");
  Result (*module_function)(Function*, Module, const char* name) = Symbol("cuModuleGetFunction");
  Result (*set_function_attribute)(Function, int attribute, int value) = Symbol("cuFuncSetAttribute");
  Result (*function_attribute)(int* value, int attribute, Function) = Symbol("cuFuncGetAttribute");
  Result (*active_clusters)(int* count, Function, const LaunchConfig*) = Symbol("cuOccupancyMaxActiveClusters");
  Result (*launch)(const LaunchConfig*, Function, void** parameters, void** extra) = Symbol("cuLaunchKernelEx");
  Result (*allocate)(void**, size_t bytes, Stream) = Symbol("cuMemAllocAsync");
  Result (*free)(void*, Stream) = Symbol("cuMemFreeAsync");
  Result (*copy)(void* to, const void* from, size_t bytes, Stream) = Symbol("cuMemcpyDtoDAsync_v2");
  Result (*capture_status)(Stream, int* status) = Symbol("cuStreamIsCapturing");
  Result (*create_graph)(Graph*, unsigned flags) = Symbol("cuGraphCreate");
  Result (*destroy_graph)(Graph) = Symbol("cuGraphDestroy");
  Result (*add_kernel)(GraphNode*, Graph, const GraphNode* after, size_t count,
                       const KernelNode*) = Symbol("cuGraphAddKernelNode_v2");
  Result (*add_edges)(Graph, const GraphNode* from, const GraphNode* to, const Edge*,
                      size_t count) = Symbol("cuGraphAddDependencies_v2", Symbol::kOptional);
  Result (*instantiate)(GraphExec*, Graph, unsigned long long flags) = Symbol("cuGraphInstantiateWithFlags");
  Result (*destroy_instance)(GraphExec) = Symbol("cuGraphExecDestroy");
  Result (*update_kernel)(GraphExec, GraphNode, const KernelNode*) = Symbol("cuGraphExecKernelNodeSetParams_v2");
  Result (*launch_graph)(GraphExec, Stream) = Symbol("cuGraphLaunch");

  // Before CUDA 12.3 a graph has no edge for launches that overlap, and any launch may be captured into one.
  bool overlaps_launches() const { return add_edges != nullptr; }
};

const Driver& driver();
void check(Result result, const char* action);

// Makes a context current for a scope.
class ContextScope {
 public:
  explicit ContextScope(Context context) { check(driver().push_context(context), "entering the CUDA context"); }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    Context popped;
    driver().pop_context(&popped);
  }
};

}  // namespace bnnrt::cuda
