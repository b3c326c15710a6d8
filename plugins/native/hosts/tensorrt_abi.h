// The part of TensorRT's plugin interface that the plugins use, since its packages carry no headers. What matters here
// is the order of the virtual methods and the layout of the structures, which TensorRT 10 and 11 share.
// Configure with BNNRT_TENSORRT_INCLUDE to compile against a real SDK instead.
#pragma once

#ifdef BNNRT_TENSORRT_SDK
#include <NvInferRuntime.h>
#else

#include <cstddef>
#include <cstdint>

using cudaStream_t = struct CUstream_st*;

namespace nvinfer1 {

enum class DataType : int32_t { kFLOAT = 0, kHALF = 1, kINT32 = 3 };
enum class TensorFormat : int32_t { kLINEAR = 0 };
enum class PluginFieldType : int32_t { kINT32 = 5 };
enum class PluginCapabilityType : int32_t { kCORE, kBUILD, kRUNTIME };
enum class DimensionOperation : int32_t { kSUM = 0, kPROD = 1, kMAX = 2, kSUB = 4, kFLOOR_DIV = 7 };
enum class TensorRTPhase : int32_t { kBUILD, kRUNTIME };

struct Dims {
  int32_t nbDims;
  int64_t d[8];
};

struct PluginTensorDesc {
  Dims dims;
  DataType type;
  TensorFormat format;
  float scale;
};

struct DynamicPluginTensorDesc {
  PluginTensorDesc desc;
  Dims min, max, opt;
};

struct PluginField {
  const char* name;
  const void* data;
  PluginFieldType type;
  int32_t length;
};

struct PluginFieldCollection {
  int32_t nbFields;
  const PluginField* fields;
};

class IDimensionExpr;
class ILoggerFinder;
class IPluginResourceContext;

struct DimsExprs {
  int32_t nbDims;
  const IDimensionExpr* d[8];
};

// A handle that forwards to TensorRT's own object.
class IExprBuilder {
 public:
  const IDimensionExpr* constant(int64_t value) noexcept { return target_->constant(value); }
  const IDimensionExpr* operation(DimensionOperation op, const IDimensionExpr& a, const IDimensionExpr& b) noexcept {
    return target_->operation(op, a, b);
  }

 private:
  struct Target {
    virtual ~Target() = default;
    virtual const IDimensionExpr* constant(int64_t) = 0;
    virtual const IDimensionExpr* operation(DimensionOperation, const IDimensionExpr&, const IDimensionExpr&) = 0;
  };
  virtual ~IExprBuilder() = default;
  Target* target_;
};

struct InterfaceInfo {
  const char* kind;
  int32_t major, minor;
};

struct IVersionedInterface {
  virtual int32_t getAPILanguage() const noexcept { return 0; }  // C++
  virtual InterfaceInfo getInterfaceInfo() const noexcept = 0;
  virtual ~IVersionedInterface() = default;
};

struct IPluginCapability : IVersionedInterface {};
struct IPluginCreatorInterface : IVersionedInterface {};

struct IPluginV3 : IVersionedInterface {
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN", 1, 0}; }
  virtual IPluginCapability* getCapabilityInterface(PluginCapabilityType) noexcept = 0;
  virtual IPluginV3* clone() noexcept = 0;
};

struct IPluginV3OneCore : IPluginCapability {
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
};

struct IPluginV3OneBuild : IPluginCapability {
  using Ranges = const DynamicPluginTensorDesc*;
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_BUILD", 1, 0}; }
  virtual int32_t configurePlugin(Ranges in, int32_t, Ranges out, int32_t) noexcept = 0;
  virtual int32_t getOutputDataTypes(DataType* out, int32_t, const DataType* in, int32_t) const noexcept = 0;
  virtual int32_t getOutputShapes(const DimsExprs* in, int32_t, const DimsExprs* shape_inputs, int32_t, DimsExprs* out,
                                  int32_t, IExprBuilder&) noexcept = 0;
  virtual bool supportsFormatCombination(int32_t position, Ranges all, int32_t inputs, int32_t outputs) noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual size_t getWorkspaceSize(Ranges in, int32_t, Ranges out, int32_t) const noexcept = 0;
  virtual int32_t getValidTactics(int32_t*, int32_t) noexcept { return 0; }
  virtual int32_t getNbTactics() noexcept { return 0; }
  virtual const char* getTimingCacheID() noexcept { return nullptr; }
  virtual int32_t getFormatCombinationLimit() noexcept { return 100; }
  virtual const char* getMetadataString() noexcept { return nullptr; }
};

struct IPluginV3OneRuntime : IPluginCapability {
  using Shapes = const PluginTensorDesc*;
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_RUNTIME", 1, 0}; }
  virtual int32_t setTactic(int32_t) noexcept { return 0; }
  virtual int32_t onShapeChange(Shapes in, int32_t, Shapes out, int32_t) noexcept = 0;
  virtual int32_t enqueue(Shapes in, Shapes out, const void* const* inputs, void* const* outputs, void* workspace,
                          cudaStream_t) noexcept = 0;
  virtual IPluginV3* attachToContext(IPluginResourceContext*) noexcept = 0;
  virtual const PluginFieldCollection* getFieldsToSerialize() noexcept = 0;
};

struct IPluginCreatorV3One : IPluginCreatorInterface {
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN CREATOR_V3ONE", 1, 0}; }
  virtual IPluginV3* createPlugin(const char* layer_name, const PluginFieldCollection*, TensorRTPhase) noexcept = 0;
  virtual const PluginFieldCollection* getFieldNames() noexcept = 0;
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
};

}  // namespace nvinfer1

#endif
