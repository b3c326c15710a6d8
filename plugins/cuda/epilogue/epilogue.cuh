// From a warp's accumulators to the layer's results.
//
// Where a binary layer's sums (see sums.cuh) fit in 16 bits (Layer::narrow), a lane's two rows share a register, biased
// by 2^15. Where the layer only thresholds (Layer::integer_sign), the offset also takes away the first threshold, and
// the answer is the top bit of each half: two instructions a sum, all told. Its table holds the gaps to the others.
//
// Several thresholds cost more than the sums. So where they follow a pool (Layer::pools_sums), a register holds two
// channels, four apart, and only the larger of the lane's two rows is compared.
#pragma once

#include "epilogue/steps.cuh"
#include "epilogue/sums.cuh"
#include "mainloop/rows.cuh"

BNNRT_CONCEPT(ProductLayer, Its::fused_pool, Its::window_rows, Its::pooled_values, Its::pooled_by, Its::narrow,
              Its::integer_sign, Its::interior_y, Its::interior_x, Its::slot_bytes, Its::gains, Its::pools_sums,
              Its::sums_strips, Its::raster) and
    (EpilogueLayer<Its> and GatheredLayer<Its>);

// Whether the shortcut is one load for each pixel and eight channels, which can then be issued early.
template <class Layer, Source kSource = Layer::shortcut>
constexpr bool kPlainShortcut = kSource.port.present() && kWholeEights<kSource.port> && kSource.window.one_tap() &&
                                same(kSource.port.height, Layer::height) && same(kSource.port.width, Layer::width) &&
                                !kSource.window.padded() && (kSource.first | kSource.span) % 8 == 0;

// For a channel below Columns.
template <class Layer, int Columns = Layer::columns, Port kPort>
__forceinline__ void load_shortcut(StoredEight<kPort>& to, const char* tensor, Site site, int channel) {
  constexpr Source kSource = Layer::shortcut;
  const u32 own = channel - kSource.first;
  to.load(tensor, site, kSource.span > kSource.port.channels ? own % kSource.port.channels : own,
          (kSource.first == 0 && kSource.span == Columns) || own < kSource.span);
}

template <ProductLayer Layer, int Columns, int TableStride>
class Epilogue {
  static constexpr int kGroups = Columns / 32, kPairs = ceil_div(kGroups, 2), kPlanes = Layer::bits.planes();
  static constexpr bool kBinary = Operand<Layer>::kBits;
  static constexpr u32 kMatchGain = u32(Layer::gains.match), kDenominator = Layer::gains.denominator;
  // A first layer that only thresholds has registers to spare for the thresholds, and no time to reload them.
  static constexpr bool kFloatSign =
      !kBinary && kStepCount<Layer> == 1 && Layer::bits.present() && kPlanes == 1 && !Layer::values.present();
  static constexpr Source kShortcut = Layer::shortcut;
  static constexpr bool kEarlyShortcut = kPlainShortcut<Layer>;
  // Its bits are set outside a band of sums, which is two thresholds: see plugins/specialiser/passes/bands.py.
  static constexpr bool kBand = Layer::integer_sign && kStepCount<Layer> > 1;
  static constexpr bool kRowsShare = Layer::narrow && !Layer::pools_sums;
  // A gate of channels, where a warp's rows are of one sample, and the sums leave registers for it.
  static constexpr bool kEarlyGate =
      Layer::gate.channels > 1 && same(Layer::gate.height, 1) && same(Layer::gate.width, 1) &&
      is_multiple(Rows<Layer>::kPerImage, 16) && Columns <= 64 && kWholeEights<Layer::gate>;
  static_assert(!Layer::integer_sign || Layer::narrow);

 public:
  using Sums = u32[Columns / 2];

  // Takes what depends on the two rows' places in their images. It reads only constants. `table` points at this tile's
  // first column.
  __forceinline__ Epilogue(const Arguments<1>& arguments, const float* table, int first_column, const Site (&sites)[2])
      : arguments_(arguments), table_(table + threadIdx.x % 4 * 8), channel_(first_column + threadIdx.x % 4 * 8) {
    if constexpr (kBinary) {
      const int* offsets[] = {arguments.offsets + border_class<Layer>(sites[0]) * Layer::columns + channel_,
                              arguments.offsets + border_class<Layer>(sites[1]) * Layer::columns + channel_};
#pragma unroll
      for (int i = 0; i < 8 * kGroups; i += 4) {
        u32 rows[2][4];
        load<16>(rows[0], offsets[0] + i / 8 * 32 + i % 8);
        if constexpr (kBorderClasses<Layer> > 1)
          load<16>(rows[1], offsets[1] + i / 8 * 32 + i % 8);
        else
          for (int j = 0; j < 4; ++j) rows[1][j] = rows[0][j];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          if constexpr (Layer::pools_sums)
            for (int half = 0; half < 2; ++half)
              offsets_[half][i / 8 * 4 + j] =
                  i % 8 ? offsets_[half][i / 8 * 4 + j] + (rows[half][j] << 16) : rows[half][j] + 0x80008000;
          else if constexpr (Layer::narrow)
            offsets_[0][i + j] = rows[0][j] + (rows[1][j] << 16) + 0x80008000;
          else
            offsets_[0][i + j] = rows[0][j], offsets_[1][i + j] = rows[1][j];
      }
    }
    if constexpr (kFloatSign)
      for (int group = 0; group < kGroups; ++group) read_eight(thresholds_[group], table_ + 32 * group);
    if constexpr (Layer::bits.present()) {
      // After the quad's transposition, lane t has row t % 2 of group t / 2 in each pair of groups.
      const int t = threadIdx.x % 4;
      const Site site = t % 2 ? sites[1] : sites[0];
      word_ = first_column / 32 + (kGroups > 1 ? t / 2 : 0);
      bits_ = arguments.bits + Layer::bits.offset(site.y >> Layer::fused_pool, site.x >> Layer::fused_pool, word_) / 4;
      selectors_[0] = t % 2 ? 0x3715 : 0x6240, selectors_[1] = t / 2 ? 0x3276 : 0x5410;
      pin(bits_), pin(selectors_[0]), pin(selectors_[1]);
      stores_ = (kGroups > 1 || t < 2) && (!Layer::fused_pool || (threadIdx.x & 5) == 0);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        below_[pair] = arguments.masks[word_ + 2 * pair];
        if constexpr (Layer::fused_pool) invert_[pair] = arguments.masks[Layer::columns / 32 + word_ + 2 * pair];
      }
    }
  }

  // Called before the products, which then hide the shortcut's latency. Images past the batch must be clamped.
  __forceinline__ void prefetch(const Site (&sites)[2], int images_ahead = 0) {
    if constexpr (kShortcut.port.present())
      if (images_ahead) request_shortcut(sites, images_ahead);
    if constexpr (kEarlyGate)
      for (int group = 0; group < kGroups; ++group)
        read_gate<Layer::gate>(gates_[group], arguments_.gate, sites[0], channel_ + 32 * group);
    if constexpr (kEarlyShortcut) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
#pragma unroll
        for (int half = 0; half < 2; ++half)
          load_shortcut<Layer>(shortcuts_[group][half], arguments_.shortcut, sites[half], channel_ + 32 * group);
    }
  }

  // `ones` is this lane's share of pop(a). Only rows that are `live` are stored.
  __forceinline__ void finish(const Sums& sums, const int (&ones)[2], const Site (&sites)[2],
                              const bool (&live)[2]) const {
    u32 row_terms[2] = {kRowsShare ? u32(ones[0]) + (u32(ones[1]) << 16) : u32(ones[0]), u32(ones[1])};
    if constexpr (counts_ones<Layer>()) {
      for (int i = 0; i < (kRowsShare ? 1 : 2); ++i) {
        row_terms[i] += __shfl_xor_sync(kWholeWarp, row_terms[i], 1);
        row_terms[i] += __shfl_xor_sync(kWholeWarp, row_terms[i], 2);
        if constexpr (!Layer::gains.real) row_terms[i] *= u32(Layer::gains.row);
      }
    }

#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const int first = 2 * pair, last = least(first + 1, kGroups - 1);
      u32 signs[kPlanes] = {};  // a byte for each row of the first group, then of the last
      if constexpr (Layer::pools_sums) {
        pooled_groups(signs, sums, row_terms, first, last);
      } else if constexpr (Layer::integer_sign) {
        whole_groups(signs, sums, row_terms, first, last);
      } else {
#pragma unroll
        for (int group = last; group >= first; --group) float_group(signs, sums, row_terms, group, sites, live);
      }
      if constexpr (Layer::bits.present()) store_bits(signs, pair, sites, live);
    }
  }

 private:
  // Asks the L2 cache for this tile's columns of a later image. A quad's lanes share the lines, or the pool's window.
  __forceinline__ void request_shortcut(const Site (&sites)[2], int images_ahead) const {
    constexpr Port kPort = kShortcut.port;
    constexpr Window kPool = kShortcut.window;
    if constexpr (kPort.channels_last && !kPool.padded() && is_fixed(kPool.y.size, kPool.x.size)) {
      constexpr int kLine = 128 / kPort.element_bytes(), kLines = ceil_div(least(Columns, kShortcut.span), kLine);
      const int t = threadIdx.x % 4;
#pragma unroll
      for (int first = 0; first < 2 * kLines * kPool.area(); first += 4) {
        const int i = min(first + t, 2 * kLines * kPool.area() - 1);
        const Site site = i % 2 ? sites[1] : sites[0];
        const int place = i / 2 / kLines, channel = channel_ - 8 * t + i / 2 % kLines * kLine - kShortcut.first;
        const Site from{min(site.image + images_ahead, arguments_.batch - 1),
                        kPool.y.input(site.y, place / kPool.x.size), kPool.x.input(site.x, place % kPool.x.size)};
        if (u32(channel) < kShortcut.span)
          prefetch_to_l2(arguments_.shortcut + offset_of<kPort>(from, u32(channel) % kPort.channels));
      }
    }
  }

  __forceinline__ u32 both_rows(const Sums& sums, const u32 (&row_terms)[2], int group, int i) const {
    const u32 second = sum_at(sums, group, 1, i) * (kMatchGain << 16) + offsets_[0][8 * group + i];
    return sum_at(sums, group, 0, i) * kMatchGain + second + row_terms[0];
  }

  __forceinline__ void whole_groups(u32 (&signs)[kPlanes], const Sums& sums, const u32 (&row_terms)[2], int first,
                                    int last) const {
#pragma unroll
    for (int four = 0; four < 8; four += 4) {
      const auto reached = [&](int threshold) BNNRT_INLINE {
        Words<8> differences;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int group = i % 2 ? last : first;
          const uint4 gaps = threshold
                                 ? *reinterpret_cast<const uint4*>(table_ + threshold * TableStride + 32 * group + four)
                                 : uint4{};
          differences.at[i] = both_rows(sums, row_terms, group, four + i / 2) - (&gaps.x)[i / 2];
        }
        return differences;
      };
      const auto take = [&](int plane, const Words<8>& own) BNNRT_INLINE {
        for (int i = 0; i < 4; ++i)
          signs[plane] |= top_bits_as_bytes(own.at[2 * i], own.at[2 * i + 1]) & 0x01010101 << (four + i);
      };
      if constexpr (kBand) {
        Words<8> outside = reached(0), past = reached(1);
        for (int i = 0; i < 8; ++i) outside.at[i] = ~outside.at[i] | past.at[i];
        take(0, outside);
      } else {
        count_thresholds<Layer::bits>(reached, take);
      }
    }
  }

  __forceinline__ void pooled_groups(u32 (&signs)[kPlanes], const Sums& sums, const u32 (&row_terms)[2], int first,
                                     int last) const {
    const auto both_channels = [&](int group, int half, int i) BNNRT_INLINE {
      const u32 second = sum_at(sums, group, half, i + 4) * (kMatchGain << 16) + offsets_[half][4 * group + i];
      return sum_at(sums, group, half, i) * kMatchGain + second + row_terms[half] * 0x10001;
    };
    const auto reached = [&](int threshold) BNNRT_INLINE {
      Words<8> differences;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int group = i % 2 ? last : first;
        const uint4 gaps =
            threshold ? *reinterpret_cast<const uint4*>(table_ + threshold * TableStride + 32 * group) : uint4{};
        differences.at[i] =
            larger_shorts(both_channels(group, 0, i / 2), both_channels(group, 1, i / 2)) - (&gaps.x)[i / 2];
      }
      return differences;
    };
    count_thresholds<Layer::bits>(reached, [&](int plane, const Words<8>& own) BNNRT_INLINE {
      u32 nibbles = 0;
      for (int i = 0; i < 4; ++i) nibbles |= top_bits_as_bytes(own.at[2 * i], own.at[2 * i + 1]) & 0x10011001 << i;
      signs[plane] = __byte_perm(nibbles | nibbles >> 8, 0, 0x2200);
    });
  }

  __forceinline__ float value(const Sums& sums, const u32 (&row_terms)[2], int group, int half, int i) const {
    if constexpr (!kBinary)
      return __uint_as_float(sum_at(sums, group, half, i));
    else if constexpr (Layer::narrow)  // sixteen bits set into the significand of 2^23, over the denominator
      return __uint_as_float(__byte_perm(both_rows(sums, row_terms, group, i), __float_as_uint(0x1p23f / kDenominator),
                                         half ? 0x7632 : 0x7610)) -
             (0x1p23f + 0x1p15f) / kDenominator;
    else
      return __fmul_rn(int(sum_at(sums, group, half, i) * kMatchGain + offsets_[half][8 * group + i] + row_terms[half]),
                       1.f / kDenominator);
  }

  __forceinline__ void float_group(u32 (&signs)[kPlanes], const Sums& sums, const u32 (&row_terms)[2], int group,
                                   const Site (&sites)[2], const bool (&live)[2]) const {
    const int channel = channel_ + 32 * group;
    EightChannels v[2];
    uint4 halves[2];
    u32 zero_points[8];
    if constexpr (Layer::gains.real)
      for (int i = 0; i < 8; i += 4)
        load<16>(zero_points + i, arguments_.offsets + kBorderClasses<Layer> * Layer::columns + channel + i);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      v[i / 8][i % 8] = Layer::gains.real ? real_sum<Layer>(sum_at(sums, group, i / 8, i % 8), row_terms[i / 8],
                                                            zero_points[i % 8], offsets_[i / 8][8 * group + i % 8])
                                          : value(sums, row_terms, group, i / 8, i % 8);
    if constexpr (kFloatSign) {
      signs[0] = shift_in_signs<false>(signs[0], reaching(v, thresholds_[group]));
    } else {
      const auto gate = [&](int half, auto& factors) BNNRT_INLINE {
        if constexpr (kEarlyGate)
          for (int i = 0; i < 8; ++i) factors[i] = gates_[group][i];
        else
          read_gate<Layer::gate>(factors, arguments_.gate, sites[half], channel);
      };
      const auto shortcut = [&](int half, EightChannels& added) {
        if constexpr (kEarlyShortcut) {
          return shortcuts_[group][half].read(added);
        } else {
          for (float& x : added) x = 0;
          if constexpr (kShortcut.port.present())
            read_pooled<kShortcut>(added, arguments_.shortcut, sites[half], channel);
          return as_halves(added);
        }
      };
      apply_steps<Layer, TableStride>(v, halves, signs, table_ + 32 * group, shortcut, gate);
    }
    if constexpr (Layer::sums_strips) store_strip(v, halves, sites[0], channel, live[0]);
    if constexpr (Layer::pooled_values.present()) {
      store_pooled(v, sites[0], channel, live[0]);
    } else if constexpr (Layer::values.present()) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (live[half]) write_eight<Layer::values>(arguments_.values, sites[half], channel, v[half], halves[half]);
    }
  }

  // Stores the sum of the warp's sixteen values, in the order of pool_image.cuh. At each step a lane passes on half of
  // its channels, so quad g ends with the g-th.
  __forceinline__ void store_strip(EightChannels (&v)[2], const uint4 (&halves)[2], Site site, int channel,
                                   bool live) const {
    if constexpr (Layer::values.half()) widen(v[0], halves[0]), widen(v[1], halves[1]);
    EightChannels sums;
    for (int i = 0; i < 8; ++i) sums[i] = __fadd_rn(v[0][i], v[1][i]);
#pragma unroll
    for (int kept = 4; kept > 0; kept /= 2)
#pragma unroll
      for (int i = 0; i < kept; ++i) {
        const bool upper = threadIdx.x & 4 * kept;
        const float other = __shfl_xor_sync(kWholeWarp, upper ? sums[i] : sums[kept + i], 4 * kept);
        sums[i] = __fadd_rn(upper ? sums[kept + i] : sums[i], other);
      }
    const i64 strip = i64(site.image) * (Rows<Layer>::kPerImage / 16) + (site.y * Layer::width + site.x) / 16;
    if (const int own = channel + threadIdx.x % 32 / 4; live && own < Layer::channels)
      arguments_.strips[strip * Layer::channels + own] = sums[0];
  }

  // Stores the 2x2 pool of the values, just as a reader would have made it from the stored ones.
  __forceinline__ void store_pooled(const EightChannels (&v)[2], Site corner, int channel, bool live) const {
    const auto beside = [](float value) { return __shfl_xor_sync(kWholeWarp, value, 4); };
    EightChannels pooled;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (Layer::pooled_by == Reduce::kMax) {
        pooled[i] = larger(v[0][i], v[1][i]);
        pooled[i] = larger(pooled[i], beside(pooled[i]));
      } else {
        const float upper = Layer::values.half() ? rounded_to_half(v[0][i]) : v[0][i];
        const float lower = Layer::values.half() ? rounded_to_half(v[1][i]) : v[1][i];
        pooled[i] = (upper + beside(upper) + lower + beside(lower)) / 4;
      }
    }
    if (live && corner.x % 2 == 0)
      write_eight<Layer::pooled_values>(arguments_.values, {corner.image, corner.y / 2, corner.x / 2}, channel, pooled,
                                        as_halves(pooled));
  }

  __forceinline__ void store_bits(const u32 (&signs)[kPlanes], int pair, const Site (&sites)[2],
                                  const bool (&live)[2]) const {
    const int t = threadIdx.x % 4;
    u32* to = bits_ + (t % 2 ? sites[1].image : sites[0].image) * (Layer::bits.bytes() / 4) + 2 * pair;
    const bool real = Layer::bits.words() % kGroups == 0 || word_ + 2 * pair < Layer::bits.words();
    u32 words[kPlanes], beside[kPlanes];
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      u32 word = signs[plane];  // the quad transposes its 4x4 bytes
      word = __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 1), selectors_[0]);
      word = __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 2), selectors_[1]);
      words[plane] = word ^ below_[pair];
    }
#pragma unroll
    for (int distance = Layer::pools_sums ? 4 : 1; Layer::fused_pool && distance <= 4; distance *= 4) {
      for (int plane = 0; plane < kPlanes; ++plane) beside[plane] = __shfl_xor_sync(kWholeWarp, words[plane], distance);
      keep_higher<Layer::bits>(words, beside);
    }
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane)
      store_if(to + plane * Layer::bits.words(), Layer::fused_pool ? words[plane] ^ invert_[pair] : words[plane],
               stores_ && real && (t % 2 ? live[1] : live[0]));
  }

  const Arguments<1>& arguments_;
  const float* table_;
  int channel_;  // this lane's first
  u32 offsets_[2][8 * kGroups];
  EightChannels thresholds_[kGroups], gates_[kGroups];
  StoredEight<kShortcut.port> shortcuts_[kGroups][2];
  u32* bits_;
  int word_;
  bool stores_;
  u32 selectors_[2], below_[kPairs], invert_[kPairs];
};
