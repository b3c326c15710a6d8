// The little that the library needs to know of a host's tensors and ops.
#pragma once

#include <cstdint>
#include <vector>

#include "error.h"

namespace bnnrt {

inline constexpr const char* kDomain = "bnnrt";
inline constexpr const char* kOps[] = {
    "BinaryFC",   "BinaryConv", "BinaryConvTranspose", "BinaryMatMul",  "DirectConv", "WinogradConv", "PackBits",
    "UnpackBits", "Pointwise",  "RowSoftmax",          "RowLogSoftmax", "RowNorm",    "LineSoftmax",  "FusedLayers"};

enum class Element : int32_t { kFloat32 = 1, kUint8 = 2, kInt32 = 6, kFloat16 = 10 };  // ONNX's numbers

constexpr int element_bytes(Element element) {
  return element == Element::kUint8 ? 1 : element == Element::kFloat16 ? 2 : 4;
}

struct TensorType {
  Element element;
  std::vector<int64_t> shape;
};

struct Tensor : TensorType {
  void* data;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline int64_t product(const std::vector<int64_t>& factors, size_t first = 0) {
  int64_t result = 1;
  for (size_t i = first; i < factors.size(); ++i)
    require(!__builtin_mul_overflow(result, factors[i], &result), "a size overflows 64 bits");
  return result;
}

// Layers read a sample as a flat run of elements, so any shape serves that has the right number of them.
inline void require_samples(const TensorType& given, size_t index, int64_t batch, Element element, int64_t elements) {
  require(given.element == element, "input ", index, " has ONNX element type ", int(given.element), ", not ",
          int(element));
  require(!given.shape.empty() && given.shape[0] == batch, "input ", index, " does not have a batch of ", batch);
  const int64_t found = product(given.shape, 1);
  require(found == elements, "input ", index, " has ", found, " elements a sample, not ", elements);
}

}  // namespace bnnrt
