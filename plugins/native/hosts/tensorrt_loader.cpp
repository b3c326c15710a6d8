// For hosts that only dlopen a plugin library, as Triton and ONNX Runtime's TensorRT provider do. Opening this one has
// TensorRT load libbnnrt.so, which must lie beside it. That library cannot register itself: TensorRT's own loadLibrary
// would then find its creators taken.
#include <dlfcn.h>

#include <cstdio>
#include <string>

namespace {

struct Edition {
  const char* library;
  int load_library;  // its slot in IPluginRegistry's table of virtual methods, which TensorRT 11 shortened
};

constexpr Edition kEditions[] = {
    {"libnvinfer.so.11", 6}, {"libnvinfer_lean.so.11", 6}, {"libnvinfer.so.10", 10}, {"libnvinfer_lean.so.10", 10}};

struct Registry {
  void* (*const* methods)(Registry*, const char*);
};

[[gnu::constructor]] void register_plugins() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(register_plugins), &self);
  std::string path = self.dli_fname;
  path.replace(path.rfind('/') + 1, path.npos, "libbnnrt.so");
  for (const Edition& edition : kEditions) {
    void* tensorrt = dlopen(edition.library, RTLD_NOW | RTLD_NOLOAD);
    if (!tensorrt) continue;
    Registry* registry = reinterpret_cast<Registry* (*)()>(dlsym(tensorrt, "getPluginRegistry"))();
    if (!registry->methods[edition.load_library](registry, path.c_str()))
      std::fprintf(stderr, "bnnrt: TensorRT did not load %s: it is missing, or its plugins are registered already\n",
                   path.c_str());
    return;
  }
  std::fputs("bnnrt: this process has not loaded TensorRT 10 or 11, so no plugin was registered\n", stderr);
}

}  // namespace
