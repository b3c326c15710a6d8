// The part of the CUDA driver's interface that the executor uses. libcuda is opened on first use, so the library
// loads on machines that have none.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bnnrt::cuda {

using Result = int;
using Context = struct ContextHandle*;
using Function = struct FunctionHandle*;
using Module = struct ModuleHandle*;
using Stream = struct StreamHandle*;

inline constexpr int kMultiprocessorCount = 16, kComputeMajor = 75, kComputeMinor = 76;  // device attributes
inline constexpr int kMaxDynamicSharedBytes = 8;                                         // a function attribute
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

struct Driver {
  Result (*init)(unsigned flags);
  Result (*error_string)(Result, const char**);
  Result (*stream_context)(Stream, Context*);
  Result (*push_context)(Context);
  Result (*pop_context)(Context*);
  Result (*context_device)(int*);
  Result (*device_attribute)(int* value, int attribute, int device);
  Result (*load_module)(Module*, const void* image);
  Result (*unload_module)(Module);
  Result (*module_function)(Function*, Module, const char* name);
  Result (*set_function_attribute)(Function, int attribute, int value);
  Result (*launch)(const LaunchConfig*, Function, void** parameters, void** extra);
  Result (*allocate)(void**, size_t bytes, Stream);
  Result (*free)(void*, Stream);
  Result (*copy)(void* to, const void* from, size_t bytes, Stream);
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
