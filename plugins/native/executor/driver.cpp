#include "executor/driver.h"

#include <dlfcn.h>

#include "error.h"

namespace bnnrt::cuda {

Symbol::Symbol(const char* name, Need need) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  require(library, "no NVIDIA driver: libcuda.so.1 did not load");
  address = dlsym(library, name);
  require(address || need == kOptional, "the NVIDIA driver lacks ", name, ": it must be version 525 or later");
}

const Driver& driver() {
  static const Driver opened = [] {
    const Driver bound{};
    require(bound.init(0) == 0, "the NVIDIA driver finds no usable GPU");
    return bound;
  }();
  return opened;
}

void check(Result result, const char* action) {
  if (result == 0) return;
  const char* reason = nullptr;
  driver().error_string(result, &reason);
  fail(action, " failed: ", reason ? reason : "unknown CUDA error");
}

}  // namespace bnnrt::cuda
