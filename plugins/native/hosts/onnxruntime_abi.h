// The part of ONNX Runtime's C interface that the custom ops use, since its packages carry no headers.
// tests/support/native/onnxruntime_abi_check.cpp holds it against the real one.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace bnnrt::ort {

inline constexpr uint32_t kApiVersion = 17;  // the first with KernelContext_ParallelFor
inline constexpr int kFail = 1, kUndefinedElement = 0, kVariadic = 2, kDefaultMemory = 0;

struct CustomOp;

// OrtApi is a table of function pointers: name, slot, result and parameters. Enumerations pass as int.
// clang-format off
#define BNNRT_ORT_FUNCTIONS(X)                                                                                         \
  X(CreateStatus, 0, OrtStatus*, int, const char*)                                                                     \
  X(GetErrorMessage, 2, const char*, const OrtStatus*)                                                                 \
  X(CreateCustomOpDomain, 26, OrtStatus*, const char*, OrtCustomOpDomain**)                                            \
  X(CustomOpDomain_Add, 27, OrtStatus*, OrtCustomOpDomain*, const CustomOp*)                                           \
  X(AddCustomOpDomain, 28, OrtStatus*, OrtSessionOptions*, OrtCustomOpDomain*)                                         \
  X(GetTensorMutableData, 51, OrtStatus*, OrtValue*, void**)                                                           \
  X(GetTensorElementType, 60, OrtStatus*, const OrtTensorTypeAndShapeInfo*, int*)                                      \
  X(GetDimensionsCount, 61, OrtStatus*, const OrtTensorTypeAndShapeInfo*, size_t*)                                     \
  X(GetDimensions, 62, OrtStatus*, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t)                                 \
  X(GetTensorTypeAndShape, 65, OrtStatus*, const OrtValue*, OrtTensorTypeAndShapeInfo**)                               \
  X(GetAllocatorWithDefaultOptions, 78, OrtStatus*, OrtAllocator**)                                                    \
  X(KernelContext_GetInput, 90, OrtStatus*, const OrtKernelContext*, size_t, const OrtValue**)                         \
  X(KernelContext_GetOutput, 91, OrtStatus*, OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)            \
  X(ReleaseStatus, 93, void, OrtStatus*)                                                                               \
  X(ReleaseValue, 96, void, OrtValue*)                                                                                 \
  X(ReleaseTensorTypeAndShapeInfo, 99, void, OrtTensorTypeAndShapeInfo*)                                               \
  X(KernelInfoGetAttributeArray_int64, 163, OrtStatus*, const OrtKernelInfo*, const char*, int64_t*, size_t*)          \
  X(KernelContext_GetGPUComputeStream, 193, OrtStatus*, const OrtKernelContext*, void**)                               \
  X(KernelInfo_GetInputCount, 230, OrtStatus*, const OrtKernelInfo*, size_t*)                                          \
  X(KernelInfo_GetOutputCount, 231, OrtStatus*, const OrtKernelInfo*, size_t*)                                         \
  X(KernelInfoGetAttribute_tensor, 236, OrtStatus*, const OrtKernelInfo*, const char*, OrtAllocator*, OrtValue**)      \
  X(KernelInfo_GetNodeName, 244, OrtStatus*, const OrtKernelInfo*, char*, size_t*)                                     \
  X(KernelInfoGetConstantInput_tensor, 249, OrtStatus*, const OrtKernelInfo*, size_t, int*, const OrtValue**)          \
  X(KernelContext_ParallelFor, 274, OrtStatus*, const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*)
// clang-format on

struct Api {
#define BNNRT_ORT_METHOD(name, slot, Result, ...)                                 \
  template <class... Given>                                                       \
  Result name(Given... given) const {                                             \
    return reinterpret_cast<Result (*const*)(__VA_ARGS__)>(this)[slot](given...); \
  }
  BNNRT_ORT_FUNCTIONS(BNNRT_ORT_METHOD)
#undef BNNRT_ORT_METHOD
};

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void* kernel);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  OrtStatus* (*CreateKernelV2)(const CustomOp*, const Api*, const OrtKernelInfo*, void** kernel);
  OrtStatus* (*KernelComputeV2)(void* kernel, OrtKernelContext*);
  void* InferOutputShapeFn;
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
};

}  // namespace bnnrt::ort
