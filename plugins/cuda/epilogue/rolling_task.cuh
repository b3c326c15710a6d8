// A team's task in a rolling block: Layer::task_tiles tiles of 64 rows, by Layer::task_columns channels.
//
// A lane holds two rows of each tile, which then share each load from the table. A binary sum is as in epilogue.cuh,
// but the tensor cores count pop(a) too, against a column of ones. An integer's bits are a subnormal float, which a
// fused multiply-add takes at full speed: one adds the offset, at 2^-24 of its size, and a second the row's term.
#pragma once

#include "epilogue/epilogue.cuh"
#include "mainloop/rolling.cuh"

// A tensor without a ring is in global memory. `stores_*` are for those that something outside the block reads.
BNNRT_CONCEPT(RollingLayer, Its::lag, Its::task_tiles, Its::task_columns, Its::slices, Its::stage_slices,
              Its::input_ring, Its::shortcut_ring, Its::values_ring, Its::bits_ring, Its::stores_values,
              Its::stores_bits) and
    ProductLayer<Its>;

// As `Rolling.constants` in plugins/specialiser/kernels/rolling_block.py lays them out.
template <class Layer>
struct alignas(128) RollingConstants {
  static constexpr int kColumns = ceil_div(Layer::channels, Layer::task_columns) * Layer::task_columns;
  static constexpr int kClasses = Fragments<Layer>::kBits ? Layer::interior_y.classes * Layer::interior_x.classes : 0;
  static constexpr int kRows = Layer::integer_sign ? 0 : kTableRows<Layer>;
  static constexpr int kChunks = 2 * Layer::slices * Layer::filter_parts;

  uint4 filters[kColumns * kChunks];
  float table[most(1, kRows + kClasses)][kColumns];  // the offsets follow the steps' rows
  u32 below[kColumns / 32];
};

template <BlockShape Block, RollingTile Tile, RollingLayer Layer>
class RollingTask {
  using A = Fragments<Layer>;
  using Constants = RollingConstants<Layer>;
  using Sums = u32[Layer::task_tiles][Layer::task_columns / 2];
  static constexpr int kPixels = 2 * Layer::task_tiles, kPitch = PaddedRows<Tile>::kPitch;
  static constexpr int kPlanes = Layer::bits.planes();
  static constexpr bool kCountsOnes = Layer::math == Math::kBits && !A::kGrouped;
  static constexpr Source kShortcut = Layer::shortcut;
  static constexpr int kGroups = Layer::task_columns / 32;
  using Fetched = StoredEight<kShortcut.port>[kGroups][kPixels];
  static constexpr bool kFetches = kPlainShortcut<Layer> && !Layer::shortcut_ring.present();
  static constexpr bool kFetchesEarly = kFetches && sizeof(Fetched) + sizeof(Sums) <= 4 * 96;  // as registers allow
  static_assert(kPixels <= 4, "a quad's lanes each store one pixel's bits");

 public:
  static constexpr int kRows = 64 * Layer::task_tiles;

  // `row` is this warp's first, and `place` is how far that is from the rings' origin.
  __forceinline__ RollingTask(const Arguments<1>& arguments, const Constants& constants, char* rings,
                              const Segment<Tile>& segment, int row, u32 place)
      : arguments_(arguments), constants_(constants), rings_(rings), segment_(segment), row_(row), place_(place) {}

  __forceinline__ void run(int first_column) const {
    const Pixel own = own_pixel();
    Pixel pixels[kPixels];
    for (int i = 0; i < kPixels; ++i) pixels[i] = own.of_lane(i);
    Sums sums;
    int ones[kPixels] = {};
    Fetched fetched;
    multiply(sums, ones, pixels, first_column);
    if constexpr (kFetchesEarly)
      for (int group = 0; group < kGroups; ++group)
        fetch_shortcut(fetched[group], pixels, first_column + 32 * group + threadIdx.x % 4 * 8);
    unrolled<kGroups>([&](auto group) BNNRT_INLINE {
      const int word = first_column / 32 + group, channel = 32 * word + threadIdx.x % 4 * 8;
      if (Constants::kColumns - Layer::channels >= 32 && 32 * word >= Layer::channels) return;
      u32 signs[kPlanes] = {};
      if constexpr (kFetches && !kFetchesEarly) fetch_shortcut(fetched[group], pixels, channel);
      finish<group>(signs, sums, ones, pixels, fetched[group], channel);
      if constexpr (Layer::bits.present()) store_bits(signs, own, word);
    });
  }

 private:
  struct Pixel {
    Site site;  // the nearest that exists
    int border_class;
    bool inside, stored;

    // That of a lane in this quad.
    __forceinline__ Pixel of_lane(int t) const {
      const auto taken = [&](u32 value) { return pure_shuffle(value, t); };
      const u32 place = taken(site.y << 16 | site.x << 1 | stored);
      return {{int(taken(site.image)), int(place >> 16), int(place % 65536 / 2)},
              int(taken(border_class)),
              true,
              bool(place % 2)};
    }
  };

  // A quad's rows are eight apart.
  static int rows_on(int index) { return threadIdx.x % 32 / 4 + 8 * index; }

  // Lane t works out its quad's pixel t.
  __forceinline__ Pixel own_pixel() const {
    const int row = row_ + rows_on(threadIdx.x % kPixels);
    const auto [image, y, x] = PaddedRows<Tile>::site_of(row);
    const bool inside = (Tile::margin_y == 0 || y >= 0) && (Tile::margin_x == 0 || x >= 0);
    const Site site{max(0, min(image, arguments_.batch - 1)), max(y, 0), max(x, 0)};
    return {site, border_class<Layer>(site), inside, inside && row >= segment_.begin && row < segment_.end};
  }

  __forceinline__ void multiply(Sums& sums, int (&ones)[kPixels], const Pixel (&pixels)[kPixels],
                                int first_column) const {
    const Product<Block::unit, Layer::math, Layer::task_columns, Constants::kChunks> product(
        constants_.filters + first_column * Constants::kChunks);
    unrolled<Layer::task_tiles>([&](auto tile) BNNRT_INLINE {
      u32 counts[4] = {};
      unrolled<ceil_div(Layer::slices, Layer::stage_slices)>([&](auto stage) BNNRT_INLINE {
        constexpr int kFirst = stage * Layer::stage_slices;
        u32 a[least(Layer::stage_slices, Layer::slices - kFirst)][A::kParts][4];
        if constexpr (Layer::input_ring.present())
          fetch_from_ring<kFirst>(a, counts, 16 * tile);
        else
          fetch_from_image<kFirst>(a, counts, {pixels[2 * tile].site, pixels[2 * tile + 1].site});
        A::template multiply<kFirst, (stage > 0)>(product, sums[tile], a);
        product.template wait<(sizeof a + sizeof sums / 2 <= 4 * 44)>();  // if registers can hold the next stage too
      });
      ones[2 * tile] = counts[0], ones[2 * tile + 1] = counts[2];
    });
    for (auto& tile : sums) product.finish(tile);
  }

  template <int First, int Count>
  __forceinline__ void fetch_from_ring(u32 (&a)[Count][A::kParts][4], u32 (&counts)[4], int rows_on) const {
    const RingGather<Layer, kPitch> gather(rings_, place_, rows_on);
    static_assert(gather.kSlices == Layer::slices);
    unrolled<Count>([&](auto slice) BNNRT_INLINE {
      const u32 masks[] = {gather.mask(2 * (First + slice)), gather.mask(2 * (First + slice) + 1)};
      gather.template fetch<First + slice>(a[slice][0]);
      if constexpr (kCountsOnes) mma_sync<Unit::kWarp, Math::kBits>(counts, a[slice][0], masks[0], masks[1]);
      for (int i = 0; i < 4; ++i)
        if constexpr (A::kGrouped)
          a[slice][1][i] = ~a[slice][0][i];
        else if constexpr (Layer::math == Math::kXorBits)
          a[slice][0][i] &= masks[i / 2];
    });
  }

  template <int First, int Count>
  __forceinline__ void fetch_from_image(u32 (&a)[Count][A::kParts][4], u32 (&counts)[4], const Site (&sites)[2]) const {
    constexpr int kLoads = Operand<Layer>::loads(Layer::stage_slices);
    static_assert(Operand<Layer>::kSlices == Layer::slices);
    const char* images[2];
    for (int i = 0; i < 2; ++i) images[i] = arguments_.inputs[0] + sites[i].image * Layer::input.bytes();
    u32 loaded[2][kLoads * Gather<Layer>::kLoadRegisters];
    int unused[2] = {};
    Gather<Layer>(sites).template fetch<First / Layer::stage_slices * kLoads, kLoads, true>(loaded, images);
#pragma unroll
    for (int slice = 0; slice < Count; ++slice) {
      A::split(a[slice], loaded, slice, unused);
      if constexpr (kCountsOnes) mma_sync<Unit::kWarp, Math::kBits>(counts, a[slice][0], ~0u, ~0u);
    }
  }

  __forceinline__ void fetch_shortcut(StoredEight<kShortcut.port> (&to)[kPixels], const Pixel (&pixels)[kPixels],
                                      int channel) const {
    for (int i = 0; i < kPixels; ++i) load_shortcut<Layer>(to[i], arguments_.shortcut, pixels[i].site, channel);
  }

  // Most of a lane's pixels share their offsets.
  template <int Group>
  __forceinline__ void whole_sums(EightChannels (&v)[kPixels], const Sums& sums, const int (&ones)[kPixels],
                                  const Pixel (&pixels)[kPixels], int channel) const {
    constexpr int kGain = Layer::input.gain();
    constexpr float kMatchGain = 0x1p125f * kGain * (Layer::math == Math::kXorBits ? -1 : A::kGrouped ? 1 : 2);
    u32 offsets[8] = {};
#pragma unroll
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      const int own = Constants::kClasses > 1 ? pixels[pixel].border_class : 0;
      const u32 address = shared_address(&constants_.table[Constants::kRows + own][channel]);
      if (pixel == 0)
        load<16>(offsets, address), load<16>(offsets + 4, address + 16);
      else if constexpr (Constants::kClasses > 1)
        for (int i = 0; i < 8; i += 4)
          load_over<16>(offsets + i, address + 4 * i, own != pixels[pixel - 1].border_class, 1);
      const float row_term = -kGain * ones[pixel];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float matches = __uint_as_float(sum_at(sums[pixel / 2], Group, pixel % 2, i));
        v[pixel][i] = __fmaf_rn(__fmaf_rn(matches, kMatchGain, __uint_as_float(offsets[i])), 0x1p24f, row_term);
      }
    }
  }

  template <int Group>
  __forceinline__ void finish(u32 (&signs)[kPlanes], const Sums& sums, const int (&ones)[kPixels],
                              const Pixel (&pixels)[kPixels], const StoredEight<kShortcut.port> (&fetched)[kPixels],
                              int channel) const {
    EightChannels v[kPixels];
    if constexpr (A::kBits)
      whole_sums<Group>(v, sums, ones, pixels, channel);
    else
      for (int i = 0; i < 8 * kPixels; ++i)
        v[i / 8][i % 8] = __uint_as_float(sum_at(sums[i / 16], Group, i / 8 % 2, i % 8));
    if constexpr (Layer::integer_sign) {  // the offsets have taken away the thresholds
#pragma unroll
      for (int i = 8 * kPixels - 1; i >= 0; --i)
        signs[0] = __funnelshift_l(__float_as_uint(v[i / 8][i % 8]), signs[0], 1);
      signs[0] = ~signs[0];
    } else {
      uint4 halves[kPixels];
      const auto shortcut = [&](int pixel, EightChannels& added) BNNRT_INLINE {
        if constexpr (kFetches)
          return fetched[pixel].read(added);
        else
          return read_shortcut(added, pixels[pixel].site, pixel, channel);
      };
      apply_steps<Layer, Constants::kColumns>(v, halves, signs, &constants_.table[0][channel], shortcut);
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        if constexpr (Layer::values_ring.present())
          floats<Layer::values_ring, Layer::values>(channel).write(v[i], halves[i], 8 * i);
        if constexpr (Layer::stores_values)
          if (pixels[i].stored) write_eight<Layer::values>(arguments_.values, pixels[i].site, channel, v[i], halves[i]);
      }
    }
  }

  __forceinline__ uint4 read_shortcut(EightChannels& added, Site site, int pixel, int channel) const {
    for (float& value : added) value = 0;
    if constexpr (Layer::shortcut_ring.present()) {
      const u32 own = channel - kShortcut.first,
                within = kShortcut.span > kShortcut.port.channels ? own % kShortcut.port.channels : own;
      if (kShortcut.span == Layer::channels || own < kShortcut.span)
        return floats<Layer::shortcut_ring, kShortcut.port>(within).read(added, 8 * pixel);
    } else if constexpr (kShortcut.port.present()) {
      read_pooled<kShortcut>(added, arguments_.shortcut, site, channel);
    }
    return as_halves(added);
  }

  template <Ring kRing, Port kPort>
  __forceinline__ FloatRing<kRing, kPort> floats(int channel) const {
    return {rings_, place_ % kRing.rows + rows_on(0), u32(channel)};
  }

  // After the quad's transposition, lane t has the word of its pixel t, which is `own`.
  __forceinline__ void store_bits(const u32 (&signs)[kPlanes], const Pixel& own, int word) const {
    constexpr Ring kRing = Layer::bits_ring;
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const u32 bits = transposed_bytes(signs[plane]) ^ constants_.below[word];
      const int element = plane * Layer::bits.words() + word;
      if constexpr (kRing.present())
        if (t < kPixels)
          BitRing<kRing, Layer::bits>::write(rings_, place_ % kRing.rows + rows_on(t), element, own.inside ? bits : 0);
      if constexpr (Layer::stores_bits)
        store_if(arguments_.bits + offset_of<Layer::bits>(own.site, element) / 4, bits, t < kPixels && own.stored);
    }
  }

  static __forceinline__ u32 transposed_bytes(u32 word) {
    word = __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 1), threadIdx.x & 1 ? 0x3715 : 0x6240);
    return __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 2), threadIdx.x & 2 ? 0x3276 : 0x5410);
  }

  const Arguments<1>& arguments_;
  const Constants& constants_;
  char* rings_;
  const Segment<Tile>& segment_;
  int row_;
  u32 place_;
};
