// Stands in for the libcuda of CUDA_VERSION, beside an sm_90. It runs nothing, and prints each launch and graph node.
#include <dlfcn.h>

#include <cstdio>

#include "executor/driver.h"

using namespace bnnrt::cuda;

#define SUCCEEDS(name) \
  Result name() { return 0; }

extern "C" {

// clang-format off
SUCCEEDS(cuInit) SUCCEEDS(cuGetErrorString) SUCCEEDS(cuCtxPushCurrent_v2) SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncGetAttribute) SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuMemAllocAsync) SUCCEEDS(cuMemFreeAsync) SUCCEEDS(cuMemcpyDtoDAsync_v2) SUCCEEDS(cuGraphCreate)
SUCCEEDS(cuGraphDestroy) SUCCEEDS(cuGraphInstantiateWithFlags) SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuGraphExecKernelNodeSetParams_v2) SUCCEEDS(cuGraphLaunch) SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)

Result cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, 0; }
// clang-format on

Result cuDeviceGetName(char* name, int size) { return std::snprintf(name, size, "stand-in"), 0; }
Result cuStreamGetCtx(Stream, Context* context) { return *context = nullptr, 0; }
Result cuStreamIsCapturing(Stream, int* status) { return *status = 0; }

Result cuDeviceGetAttribute(int* value, int attribute) {
  return *value = attribute == kComputeMajor ? 9 : attribute == kMultiprocessorCount ? 132 : 0, 0;
}

Result cuLaunchKernelEx(const LaunchConfig* config) {
  return std::puts(config->attribute_count ? "overlapping launch" : "launch"), 0;
}

Result cuGraphAddKernelNode_v2(GraphNode*, Graph, const GraphNode*, size_t count) {
  return std::puts(count ? "waiting node" : "node"), 0;
}

#if CUDA_VERSION >= 12030
Result cuGraphAddDependencies_v2() { return std::puts("edge"), 0; }
#endif

Result cuGetExportTable() { return 1; }  // NVRTC would look for a cache there

// How cuda-bindings finds the others.
Result cuGetProcAddress_v2(const char* name, void** function) {
  return !(*function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name));
}
}
