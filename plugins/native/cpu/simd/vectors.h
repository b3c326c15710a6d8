// Vectors of kLanes, as the compiler's own types.
#pragma once

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector, class T>
Vector load_as(const T* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline Floats load(const float* from) { return load_as<Floats>(from); }
inline Ints load(const int32_t* from) { return load_as<Ints>(from); }

template <class T, class Vector>
void store(T* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

inline Floats splat(float value) { return value - Floats{}; }

// Calls action(n) with `count`, from 1 to Most, as a constant.
template <int Most, class Action>
void with_constant(int count, Action action) {
  if constexpr (Most > 1)
    if (count < Most) return with_constant<Most - 1>(count, action);
  action(std::integral_constant<int, Most>());
}
