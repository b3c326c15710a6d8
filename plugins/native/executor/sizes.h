// The sizes that a program works out from its inputs' shapes. docs/formats.md has the layout.
#pragma once

#include "tensor.h"

namespace bnnrt {

// A number, or if it is negative, the complement of an expression's index.
struct Field {
  int64_t code;

  bool varies() const { return code < 0; }
};

// Its operands are earlier ones. Those of kAxis are an input's index, and an axis after the batch, or kElements.
struct Expression {
  enum class Operation { kAxis, kAdd, kSubtract, kMultiply, kDivide, kMaximum, kLess, kGcd };
  static constexpr int64_t kElements = -1;

  Operation operation;
  Field left, right;
};

// Those of one run.
class Sizes {
 public:
  explicit Sizes(int batch) : batch(batch) {}
  // Throws if an input lacks an axis, or if a result overflows.
  Sizes(int batch, const std::vector<Expression>& expressions, const std::vector<TensorType>& inputs);

  int64_t operator[](Field field) const { return field.varies() ? values_.at(~field.code) : field.code; }
  int64_t within(Field field, int64_t least, int64_t most) const;

  int batch;

 private:
  std::vector<int64_t> values_;
};

}  // namespace bnnrt
