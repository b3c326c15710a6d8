// The steps of a swept stem and of its pool, for a lane that holds two channels of Tile::pairs pooled pixels.
//
// To the steps, those two channels in four pixels are eight channels. So their tables repeat each pair of columns.
#pragma once

#include "epilogue/steps.cuh"

template <class Layer, class Pool, class Tile>
class SweptEpilogue {
  static constexpr int kFours = ceil_div(Tile::pairs, 4);
  static constexpr Port kValues = Pool::values, kBits = Pool::bits;
  static_assert(!Layer::bits.present() && !Layer::shortcut.port.present() && !Pool::shortcut.port.present());
  static_assert(kFours <= 4 && (!kValues.present() || (kValues.channels_last && kValues.channels % 2 == 0)));

 public:
  using Values = EightChannels[kFours];

  // By the whole block.
  __forceinline__ void copy_tables(const FusedArguments<2>& arguments) {
    repeat_columns<Layer>(table_, arguments.layers[0].table);
    repeat_columns<Pool>(pool_table_, arguments.layers[1].table);
  }

  // `first` is the strip's first pixel in this line, and `unit` undoes the sample's scale.
  __forceinline__ void finish(const Buffers<1>& pool, Values& v, Site first, float unit) const {
    const auto no_shortcut = [](int, EightChannels&) { return uint4{}; };
    u32 no_signs[1], signs[kBits.planes()] = {};
    uint4 halves[kFours];
    if constexpr (Tile::parts > 1)
      for (int i = 0; i < 8 * kFours; ++i) v[i / 8][i % 8] *= unit;
    apply_steps<Layer, 256>(v, halves, no_signs, table_[0] + 8 * quad(), no_shortcut);
    if constexpr (Layer::values.half())
      for (int i = 0; i < kFours; ++i) widen(v[i], halves[i]);
    apply_steps<Pool, 256>(v, halves, signs, pool_table_[0] + 8 * quad(), no_shortcut);
    if constexpr (kValues.present()) store_values(pool.values, v, halves, first);
    if constexpr (kBits.present()) store_bits(pool, signs, first);
  }

 private:
  static int quad() { return threadIdx.x % 128 / 4; }
  static int channel() { return 64 * blockIdx.y + 2 * quad(); }
  static Site own(Site first, int pixel) {
    return {first.image, first.y, first.x + int(threadIdx.x % 4) * Tile::pairs + pixel};
  }

  // A later strip's first window lacks its left pixel.
  static bool is_stored(Site first, int pixel) {
    constexpr bool kFull = same(Tile::strips, 1) && same(Pool::width, 4 * Tile::pairs);
    const int x = own(first, pixel).x;
    return pixel < Tile::pairs && (kFull || (x < Pool::width && (x > first.x || first.x == 0)));
  }

  template <class Own>
  static __forceinline__ void repeat_columns(auto& to, const float* table) {
    for (int i = threadIdx.x; i < 256 * kTableRows<Own>; i += blockDim.x)
      to[i / 256][i % 256] = table[i / 256 * Own::columns + 64 * blockIdx.y + i % 256 / 8 * 2 + i % 2];
  }

  static __forceinline__ void store_values(char* tensor, const Values& v, const uint4 (&halves)[kFours], Site first) {
    char* to = tensor + offset_of<kValues>(own(first, 0), channel());
#pragma unroll
    for (int pixel = 0; pixel < Tile::pairs; ++pixel, to += kValues.pixel_bytes()) {
      if (!is_stored(first, pixel) || (Pool::channels % 64 && channel() >= Pool::channels)) continue;
      if constexpr (kValues.half())
        *reinterpret_cast<u32*>(to) = (&halves[pixel / 4].x)[pixel % 4];
      else
        *reinterpret_cast<float2*>(to) = {v[pixel / 4][pixel % 4 * 2], v[pixel / 4][pixel % 4 * 2 + 1]};
    }
  }

  // After the transposition, quad g of a warp has that warp's sixteen channels of its pixels g and g + 8.
  static __forceinline__ void store_bits(const Buffers<1>& pool, const u32 (&signs)[kBits.planes()], Site first) {
    constexpr int kWords = kBits.words(), kDepth = kBits.depth();
    const int sixteen = channel() / 16, pixel = quad() % 8;
    const u32 below = reinterpret_cast<const u16*>(pool.masks)[sixteen];
    u16* to = reinterpret_cast<u16*>(pool.bits) + offset_of<kBits>(own(first, pixel), 0) / 2 + sixteen;
#pragma unroll
    for (int plane = 0; plane < kDepth / kWords; ++plane) {
      const u32 both = transposed_pairs(signs[plane]);
      for (int i = 0; i < 2; ++i)
        if (is_stored(first, pixel + 8 * i) && sixteen < 2 * kWords)
          to[2 * (8 * i * kDepth + plane * kWords)] = both >> 16 * i ^ below;
    }
  }

  // A quad's place in its warp trades with a pair of bits' place in each half of the word.
  static __forceinline__ u32 transposed_pairs(u32 word) {
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      const u32 lower = distance == 1 ? 0x33333333 : distance == 2 ? 0x0F0F0F0F : 0x00FF00FF;
      const u32 other = __shfl_xor_sync(kWholeWarp, word, 4 * distance);
      word = threadIdx.x & 4 * distance ? select_bits(lower, other >> 2 * distance, word)
                                        : select_bits(lower, word, other << 2 * distance);
    }
    return word;
  }

  float table_[most(1, kTableRows<Layer>)][256], pool_table_[most(1, kTableRows<Pool>)][256];
};
