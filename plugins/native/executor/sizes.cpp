#include "executor/sizes.h"

#include <algorithm>
#include <numeric>

namespace bnnrt {
namespace {

using Operation = Expression::Operation;

constexpr const char* kTooLarge = "the input is past the largest size that the GPU kernels take";
constexpr int64_t kLargest = int64_t(1) << 61;  // so that no sum overflows

int64_t axis_of(const std::vector<TensorType>& inputs, size_t index, int64_t axis) {
  const std::vector<int64_t>& shape = inputs.at(index).shape;
  require(axis + 1 < int64_t(shape.size()), "input ", index, " has too few axes");
  return axis == Expression::kElements ? product(shape, 1) : shape[axis + 1];
}

int64_t result_of(Operation operation, int64_t a, int64_t b) {
  switch (operation) {
    case Operation::kAdd:
      return a + b;
    case Operation::kSubtract:
      return a - b;
    case Operation::kMultiply:
      require(!__builtin_mul_overflow(a, b, &a), kTooLarge);
      return a;
    case Operation::kDivide:
      return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
    case Operation::kMaximum:
      return std::max(a, b);
    case Operation::kLess:
      return a < b;
    default:
      return std::gcd(a, b);
  }
}

}  // namespace

Sizes::Sizes(int batch, const std::vector<Expression>& expressions, const std::vector<TensorType>& inputs)
    : batch(batch) {
  const auto operand = [&](Field field) { return within(field, -kLargest, kLargest); };
  values_.reserve(expressions.size());
  for (const auto& [operation, left, right] : expressions)
    values_.push_back(operation == Operation::kAxis ? axis_of(inputs, left.code, right.code)
                                                    : result_of(operation, operand(left), operand(right)));
}

int64_t Sizes::within(Field field, int64_t least, int64_t most) const {
  const int64_t value = (*this)[field];
  require(value >= least && value <= most, kTooLarge);
  return value;
}

}  // namespace bnnrt
