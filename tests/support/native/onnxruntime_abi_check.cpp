// Compiles only if our declarations of ONNX Runtime's interface agree with its own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "hosts/onnxruntime_abi.h"

namespace {

namespace ours = bnnrt::ort;

// A type as our header writes it.
template <class T>
struct Ours {
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <class T>
using AsOurs = typename Ours<T>::Type;
template <class T>
struct Ours<T*> {
  using Type = AsOurs<T>*;
};
template <class Result, class... Parameters>
struct Ours<Result(Parameters...)> {
  using Type = AsOurs<Result>(AsOurs<Parameters>...);
};
template <class Result, class... Parameters>
struct Ours<Result(Parameters...) noexcept> : Ours<Result(Parameters...)> {};
template <>
struct Ours<const OrtCustomOp> {
  using Type = const ours::CustomOp;
};
template <>
struct Ours<const OrtApi> {
  using Type = const ours::Api;
};

using ours::CustomOp;

#define CHECK_FUNCTION(name, slot, Result, ...)                  \
  static_assert(offsetof(OrtApi, name) == slot * sizeof(void*)); \
  static_assert(std::is_same_v<AsOurs<decltype(OrtApi::name)>, Result (*)(__VA_ARGS__)>);
BNNRT_ORT_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_MEMBER(Type, name)                                          \
  static_assert(offsetof(Ort##Type, name) == offsetof(ours::Type, name)); \
  static_assert(std::is_same_v<AsOurs<decltype(Ort##Type::name)>, decltype(ours::Type::name)>);
CHECK_MEMBER(ApiBase, GetApi)
CHECK_MEMBER(CustomOp, version)
CHECK_MEMBER(CustomOp, GetName)
CHECK_MEMBER(CustomOp, GetExecutionProviderType)
CHECK_MEMBER(CustomOp, GetInputType)
CHECK_MEMBER(CustomOp, GetInputTypeCount)
CHECK_MEMBER(CustomOp, GetOutputType)
CHECK_MEMBER(CustomOp, GetOutputTypeCount)
CHECK_MEMBER(CustomOp, KernelDestroy)
CHECK_MEMBER(CustomOp, GetInputCharacteristic)
CHECK_MEMBER(CustomOp, GetOutputCharacteristic)
CHECK_MEMBER(CustomOp, GetInputMemoryType)
CHECK_MEMBER(CustomOp, GetVariadicInputMinArity)
CHECK_MEMBER(CustomOp, GetVariadicInputHomogeneity)
CHECK_MEMBER(CustomOp, GetVariadicOutputMinArity)
CHECK_MEMBER(CustomOp, GetVariadicOutputHomogeneity)
CHECK_MEMBER(CustomOp, CreateKernelV2)
CHECK_MEMBER(CustomOp, KernelComputeV2)
CHECK_MEMBER(CustomOp, GetStartVersion)
CHECK_MEMBER(CustomOp, GetEndVersion)

// Version 17 of the structure ends where ours does.
static_assert(offsetof(OrtCustomOp, GetMayInplace) == sizeof(CustomOp));
static_assert(ours::kFail == ORT_FAIL && ours::kUndefinedElement == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
static_assert(ours::kVariadic == INPUT_OUTPUT_VARIADIC && ours::kDefaultMemory == OrtMemTypeDefault);

}  // namespace
