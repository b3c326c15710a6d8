// A height, a width, or a number that follows from them. In a specialised kernel it is a constant. In a *general* one
// the executor works it out for each run, and passes it in the kernel's second parameter, with what divides by it.
//
// The same code serves both. Whatever needs a constant of a general kernel does not compile, and must ask `is_fixed`.
#pragma once

#include "ptx/instructions.cuh"

// As `Divisor` in plugins/native/executor/executor.h. Below 2^31, n / value is the top half of 2n * multiplier,
// shifted.
template <int Count>
struct Sizes {
  struct {
    u32 value, multiplier, shift;
  } at[Count];
};

struct Size {
  int code;  // the number, or the complement of its place in `Sizes`

  __forceinline__ constexpr operator int() const { return code >= 0 ? code : int(word(0)); }
  __forceinline__ u32 divide(u32 n) const { return __umulhi(2 * n, word(1)) >> word(2); }

 private:
  __forceinline__ u32 word(int index) const { return second_parameter(12 * ~code + 4 * index); }
};

// Only a fixed size divides a negative number.
__forceinline__ constexpr int operator/(int n, Size size) { return size.code >= 0 ? n / size.code : size.divide(n); }
__forceinline__ constexpr u32 operator/(u32 n, Size size) { return size.code >= 0 ? n / size.code : size.divide(n); }
__forceinline__ constexpr int operator%(int n, Size size) {
  return size.code >= 0 ? n % size.code : n - n / size * size;
}
__forceinline__ constexpr u32 operator%(u32 n, Size size) {
  return size.code >= 0 ? n % size.code : n - n / size * size;
}

// What holds at every size that the kernel takes. A struct of constants has a plain int for a size that is fixed.
constexpr int code_of(int size) { return size; }
constexpr int code_of(Size size) { return size.code; }
constexpr bool is_fixed(auto... sizes) { return ((code_of(sizes) >= 0) && ...); }
constexpr bool same(auto a, auto b) { return code_of(a) == code_of(b); }
constexpr bool is_multiple(auto size, int of) { return is_fixed(size) && code_of(size) % of == 0; }
