// Arithmetic on two halves in a word. Each operation rounds once, and none is contracted with another.
#pragma once

#include "ptx/instructions.cuh"

#define BNNRT_ON_HALVES(name, instruction)                           \
  inline u32 name(u32 a, u32 b) {                                    \
    u32 result;                                                      \
    asm(instruction " %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b)); \
    return result;                                                   \
  }
BNNRT_ON_HALVES(add_halves, "add.rn.f16x2")
BNNRT_ON_HALVES(subtract_halves, "sub.rn.f16x2")
BNNRT_ON_HALVES(multiply_halves, "mul.rn.f16x2")
BNNRT_ON_HALVES(where_less, "set.lt.u32.f16x2")  // all ones in each half of a that is less than b's
#undef BNNRT_ON_HALVES

inline u32 multiply_add_halves(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

inline u32 select_bits(u32 mask, u32 where_set, u32 where_clear) { return (where_set & mask) | (where_clear & ~mask); }
