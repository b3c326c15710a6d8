// From loaded registers to the fragments of a slice, and which products a slice takes.
//
// An operand may come in parts, as may the filters:
//   bits               one product, pop(a & w), for each term; the epilogue may also need pop(a), counted here
//   bits, on sm_75     one product, pop(a ^ w), and nothing to count
//   signs, in groups   a filter is zero beyond its group: pop(a & plus) + pop(~a & minus)
//   half               one product
//   float32            a = a0 + a1 + a2 exactly, in bfloat16. Weights of ±1 are one part; float32 weights are three,
//                      and the products below 2^-24 of the whole are left out
//   split halves       a stem's float32, scaled into range, is a0 + a1 to 22 bits, as are its filters. The product
//                      of the two small parts is left out
//   uint8              one half holds a pixel. Its filters are one half, or two in `exact`
#pragma once

#include "mainloop/gather.cuh"
#include "ptx/mma.cuh"

// Before a term, what the higher ones have counted.
template <int Count>
__forceinline__ void shift_up(auto (&counts)[Count], Term term) {
#pragma unroll
  for (auto& count : counts) count <<= term.shift;
}

template <class Layer, bool Uint8 = Layer::input.uint8()>
struct Fragments {
  static constexpr bool kBits = Layer::math == Math::kBits || Layer::math == Math::kXorBits;
  static constexpr bool kGrouped = kBits && Layer::filter_parts == 2;
  static constexpr int kParts = Layer::math == Math::kBfloat ? 3 : Uint8 ? 1 : Layer::filter_parts;
  static constexpr int kElements = kBits ? 2 : 4;  // that a lane holds of one row in one slice

  using Filters = u32[Layer::filter_parts][4][2];  // one slice of 32 columns, for a warp that works alone

  static constexpr bool multiplies(int part, int filter_part) {
    return kGrouped ? part == filter_part : part + filter_part < most(kParts, Layer::filter_parts);
  }

  // Adds pop(a) of this lane's words, for each row.
  static __forceinline__ void count_ones(int (&ones)[2], const u32 (&a)[kParts][4]) {
    for (int i = 0; i < 4; ++i) ones[i % 2] += __popc(a[0][i]);
  }

  template <int Registers>
  static __forceinline__ void split(u32 (&a)[kParts][4], const u32 (&loaded)[2][Registers], int slice) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i % 2, word = 2 * slice + i / 2;
      if constexpr (kBits) {
        a[0][i] = loaded[half][word];
        if constexpr (kGrouped) a[1][i] = ~a[0][i];
      } else if constexpr (Layer::input.uint8()) {
        const u32* cell = loaded[half] + (Layer::vector == 1 ? 4 * word : 3 * slice);
        a[0][i] = Layer::vector == 1 ? centred_halves(cell[0], 0, cell[2], 0, cell[1] | cell[3] << 16)
                                     : centred_halves(cell[0], i / 2 * 2, cell[0], i / 2 * 2 + 1, cell[1 + i / 2]);
      } else if constexpr (Layer::math == Math::kHalf && Layer::input.half()) {
        a[0][i] = Layer::vector == 1 ? loaded[half][2 * word] | loaded[half][2 * word + 1] << 16 : loaded[half][word];
      } else {
        float low = element(loaded[half], 2 * word), high = element(loaded[half], 2 * word + 1);
        if constexpr (Layer::math == Math::kHalf) {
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

  // Issues the products of slices [First, First + Count).
  template <int First, bool Accumulate, class Product, int Sums, int Count>
  static __forceinline__ void multiply(const Product& product, u32 (&sums)[Sums], u32 (&a)[Count][kParts][4]) {
#pragma unroll
    for (int i = 0; i < Count * kParts * 4; ++i)
      pin(a[i / 4 / kParts][i / 4 % kParts][i % 4]);  // ready before the fence
    product.begin();
    unrolled<Count * kParts * Layer::filter_parts>([&](auto index) BNNRT_INLINE {
      constexpr int kSlice = index / Layer::filter_parts / kParts, kPart = index / Layer::filter_parts % kParts;
      constexpr int kFilterPart = index % Layer::filter_parts;
      if constexpr (multiplies(kPart, kFilterPart))
        product.template multiply<(Accumulate || index > 0)>(sums, a[kSlice][kPart],
                                                             (First + kSlice) * Layer::filter_parts + kFilterPart);
    });
    product.commit();
  }

  // `filters` is this lane's first word in the first of the columns, which have `Chunks` chunks. Past those, zeros.
  template <int Chunks>
  static __forceinline__ void fetch_filters(Filters& b, const char* filters, int slice) {
#pragma unroll
    for (int i = 0; i < 8 * Layer::filter_parts; ++i) {
      const int part = i / 8, block = i / 2 % 4, chunk = 2 * (slice * Layer::filter_parts + part) + i % 2;
      load_if<4>(&b[part][block][i % 2], filters + (i64(block) * Chunks + chunk) * 128, chunk < Chunks, 1);
    }
  }

  // Tensor cores truncate as they add, which over a deep sum would cost float32 its last digits. So a slice's parts are
  // summed from the smallest up, and join the total with rounding.
  template <Unit kUnit>
  static __forceinline__ void multiply_alone(u32 (&sums)[16], const u32 (&a)[kParts][4], const Filters& b) {
    constexpr bool kRounds = Layer::math == Math::kBfloat || (Uint8 && Layer::filter_parts > 1);
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      u32 own[4] = {}, *total = sums + 4 * block;
#pragma unroll
      for (int i = kParts * Layer::filter_parts - 1; i >= 0; --i)
        if (const u32(&column)[2] = b[i % Layer::filter_parts][block];
            multiplies(i / Layer::filter_parts, i % Layer::filter_parts))
          mma_sync<kUnit, Layer::math>(kRounds ? own : total, a[i / Layer::filter_parts], column[0], column[1]);
      if constexpr (kRounds)
        for (int i = 0; i < 4; ++i) total[i] = add(total[i], own[i]);
    }
  }

  static u32 add(u32 a, u32 b) { return kBits ? a + b : __float_as_uint(__uint_as_float(a) + __uint_as_float(b)); }

 private:
  static float element(const u32* loaded, int index) {
    if (!Layer::input.half()) return __uint_as_float(loaded[index]);
    return from_half(Layer::vector == 1 ? loaded[index] : loaded[index / 2] >> index % 2 * 16);
  }
};

// The fragments of an image's patches.
template <class Layer, bool Uint8 = Layer::input.uint8()>
struct Operand : Fragments<Layer, Uint8> {
  static constexpr int kSlices = ceil_div(Gather<Layer>::kLoads * Layer::vector, Fragments<Layer>::kElements);
  static constexpr int kTerms = sizeof Layer::terms / sizeof(Term);
  static constexpr int kChunks = 2 * kSlices * Layer::filter_parts * Layer::filter_planes;

  static constexpr int loads(int slices) { return ceil_div(slices * Fragments<Layer>::kElements, Layer::vector); }
};

// Filters are ordered so that, in each group of 32 columns, lane t of a quad holds channels 8t to 8t + 7.
inline u32 sum_at(const u32* sums, int group, int half, int i) {
  return sums[16 * group + i / 2 * 4 + 2 * half + i % 2];
}
