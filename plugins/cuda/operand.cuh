// From loaded registers to the fragments of a step, and which products a step takes.
//
// An operand may come in parts, as may the filters:
//   bits, one group    one product, pop(a & w); the epilogue also needs pop(a), counted here
//   bits, on sm_75     one product, pop(a ^ w), and nothing to count
//   bits, in groups    a filter is zero beyond its group: pop(a & plus) + pop(~a & minus)
//   half               one product
//   float32            a = a0 + a1 + a2 exactly, in bfloat16. Weights of ±1 are one part; float32 weights are three,
//                      and the products below 2^-24 of the whole are left out
#pragma once

#include "gather.cuh"
#include "mma.cuh"

namespace bnnrt {

template <class L>
struct Operand {
  static constexpr bool kBits = L::math == Math::kBits || L::math == Math::kXorBits;
  static constexpr bool kGrouped = kBits && L::filter_parts == 2;
  static constexpr int kParts = L::math == Math::kBfloat ? 3 : kGrouped ? 2 : 1;
  static constexpr int kElements = kBits ? 2 : 4;  // that a lane holds of one row in one step
  static constexpr int kSteps = ceil_div(Gather<L>::kLoads * L::vector, kElements);
  static constexpr int kChunks = 2 * kSteps * L::filter_parts;

  static constexpr int loads(int steps) { return ceil_div(steps * kElements, L::vector); }
  static constexpr bool multiplies(int part, int filter_part) {
    return kGrouped ? part == filter_part : part + filter_part < 3;
  }

  // `ones` gathers pop(a) of this lane's words, for each row.
  template <int Registers>
  static __forceinline__ void split(u32 (&a)[kParts][4], const u32 (&loaded)[2][Registers], int step, int (&ones)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i % 2, word = 2 * step + i / 2;
      if constexpr (kBits) {
        a[0][i] = loaded[half][word];
        if constexpr (kGrouped)
          a[1][i] = ~a[0][i];
        else if constexpr (L::math == Math::kBits)
          ones[half] += __popc(a[0][i]);
      } else if constexpr (L::math == Math::kHalf && L::input.half()) {
        a[0][i] = L::vector == 1 ? loaded[half][2 * word] | loaded[half][2 * word + 1] << 16 : loaded[half][word];
      } else {
        float low = element(loaded[half], 2 * word), high = element(loaded[half], 2 * word + 1);
        if constexpr (L::math == Math::kHalf) {
          a[0][i] = to_halves(low, high);
        } else {
#pragma unroll
          for (int part = 0; part < 3; ++part) {  // each takes the next eight bits of the significand
            a[part][i] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
            low -= __uint_as_float(__float_as_uint(low) & 0xFFFF0000);
            high -= __uint_as_float(__float_as_uint(high) & 0xFFFF0000);
          }
        }
      }
    }
  }

  // Issues the products of steps [First, First + Count).
  template <int First, bool Accumulate, class Product, int Sums, int Count>
  static __forceinline__ void multiply(const Product& product, u32 (&sums)[Sums], u32 (&a)[Count][kParts][4]) {
    product.begin(reinterpret_cast<u32(&)[Count * kParts * 4]>(a));
    unrolled<Count * kParts * L::filter_parts>([&](auto index) BNNRT_INLINE {
      constexpr int kStep = index / L::filter_parts / kParts, kPart = index / L::filter_parts % kParts;
      constexpr int kFilterPart = index % L::filter_parts;
      if constexpr (multiplies(kPart, kFilterPart))
        product.template step<(Accumulate || index > 0)>(sums, a[kStep][kPart],
                                                         (First + kStep) * L::filter_parts + kFilterPart);
    });
    product.commit();
  }

 private:
  static float element(const u32* loaded, int index) {
    if (!L::input.half()) return __uint_as_float(loaded[index]);
    return from_half(L::vector == 1 ? loaded[index] : loaded[index / 2] >> index % 2 * 16);
  }
};

}  // namespace bnnrt
