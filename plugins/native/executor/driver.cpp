#include "executor/driver.h"

#include <dlfcn.h>

#include <type_traits>

#include "error.h"

namespace bnnrt::cuda {
namespace {

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  require(library, "no NVIDIA driver: libcuda.so.1 did not load");
  const auto bind = [library](auto& function, const char* name) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name));
    require(function, "the NVIDIA driver lacks ", name, ": it must be version 580 or later");
  };
  Driver d;
  bind(d.init, "cuInit");
  bind(d.error_string, "cuGetErrorString");
  bind(d.stream_context, "cuStreamGetCtx");
  bind(d.push_context, "cuCtxPushCurrent_v2");
  bind(d.pop_context, "cuCtxPopCurrent_v2");
  bind(d.context_device, "cuCtxGetDevice");
  bind(d.device_attribute, "cuDeviceGetAttribute");
  bind(d.load_module, "cuModuleLoadData");
  bind(d.unload_module, "cuModuleUnload");
  bind(d.module_function, "cuModuleGetFunction");
  bind(d.set_function_attribute, "cuFuncSetAttribute");
  bind(d.launch, "cuLaunchKernelEx");
  bind(d.allocate, "cuMemAllocAsync");
  bind(d.free, "cuMemFreeAsync");
  bind(d.copy, "cuMemcpyDtoDAsync_v2");
  require(d.init(0) == 0, "the NVIDIA driver finds no usable GPU");
  return d;
}

}  // namespace

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

void check(Result result, const char* action) {
  if (result == 0) return;
  const char* reason = nullptr;
  driver().error_string(result, &reason);
  fail(action, " failed: ", reason ? reason : "unknown CUDA error");
}

}  // namespace bnnrt::cuda
