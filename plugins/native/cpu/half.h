// IEEE binary16 in integer arithmetic, since C++17 has no such type.
#pragma once

#include <cstdint>
#include <cstring>

namespace bnnrt {

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float from_half(uint16_t half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16, rest = uint32_t(half & 0x7FFF) << 13;
  if ((half & 0x7C00) == 0x7C00) return bit_cast<float>(sign | 0x7F800000 | rest);
  return bit_cast<float>(sign | rest) * 0x1p112f;  // the difference of the exponent biases
}

// Rounds to nearest, ties to even.
inline uint16_t to_half(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7FFFFFFF;
  if (rest > 0x7F800000) return sign | 0x7E00;
  if (rest >= 0x47800000) return sign | 0x7C00;
  // One unit in the last place of 0.5f is the spacing of subnormal halves, so the addition does the rounding.
  if (rest < 0x38800000) return sign | (bit_cast<uint32_t>(bit_cast<float>(rest) + 0.5f) & 0xFFFF);
  return sign | (rest - (112u << 23) + 0xFFF + (rest >> 13 & 1)) >> 13;
}

}  // namespace bnnrt
