// A team's part of one layer in a rolling block: Tile::tiles tiles of 64 rows, by Layer::groups words of channels.
//
// A lane holds two rows of each tile, which then share each load from the table. The tensor cores count pop(a) too,
// against eight columns of ones.
#pragma once

#include "epilogue/counts.cuh"
#include "epilogue/stream.cuh"
#include "mainloop/rolling_products.cuh"

// `shortcut_from` is a layer's index, or -1 for global memory. `stores_*` are for readers outside the block.
BNNRT_CONCEPT(RollingLayer, Its::index, Its::constants_offset, Its::lag, Its::groups, Its::task_columns,
              Its::counting_columns, Its::slices, Its::stage_slices, Its::half_sums, Its::prescaled, Its::input_ring,
              Its::bits_ring, Its::shortcut_from, Its::shortcut_lag, Its::park_offset, Its::pool_offset,
              Its::pool_windows, Its::meets, Its::stores_values, Its::stores_bits) and
    ProductLayer<Its>;

// One block's share, as `RollingLayout.constants` in plugins/specialiser/kernels/rolling_block.py lays it out.
template <class Tile, class Layer>
struct alignas(128) RollingConstants {
  static constexpr int kColumns = 32 * Layer::groups * Tile::across,
                       kChunks = 2 * Layer::slices * Layer::filter_parts * Layer::filter_planes;
  static constexpr int kRows = Layer::integer_sign ? 0 : kTableRows<Layer>;
  static constexpr int kClasses = !Fragments<Layer>::kBits    ? 0
                                  : Layer::input_ring.doubled ? Layer::integer_sign
                                                              : kBorderClasses<Layer>;

  uint4 filters[(kColumns + Layer::counting_columns * Tile::across) * kChunks];
  float table[most(1, kRows + kClasses + Layer::gains.real)][kColumns];  // the offsets follow the steps' rows
  u32 below[kColumns / 32];
};

template <BlockShape Block, RollingTile Tile, RollingLayer Layer>
class RollingTask {
  using A = Fragments<Layer>;
  using Products = RollingProducts<Tile, Layer>;
  using Rows = BatchRows<Tile>;
  using Constants = RollingConstants<Tile, Layer>;
  static constexpr int kPixels = 2 * Tile::tiles, kPlanes = Layer::bits.planes(), kAtOnce = Layer::task_columns / 32;
  static constexpr int kOwners = Block::cluster * Tile::across;
  static constexpr Source kShortcut = Layer::shortcut;

 public:
  using Values = Stream<Layer::values, Layer::groups, kPixels>;

  __forceinline__ RollingTask(const Arguments<1>& arguments, const Constants& constants, const Turn<Tile>& turn,
                              const Strip<Tile>& strip, Barrier& written)
      : arguments_(arguments), constants_(constants), turn_(turn), strip_(strip), written_(written) {}

  // With a shortcut in global memory, or with none. `meanwhile()` is called while the products run.
  __forceinline__ void run(Values& values, auto meanwhile) const {
    constexpr Port kPort = Rows::addressed(kShortcut.port);
    Stream<kPort, Layer::groups, kPixels> fetched;
    const auto fetch = [&](int first_group) BNNRT_INLINE {
      if constexpr (kPlainShortcut<Layer>) {
#pragma unroll
        for (int i = first_group * kPixels; i < (first_group + kAtOnce) * kPixels; ++i)
          load_shortcut<Layer, 32 * Layer::groups * kOwners>(fetched.at[i / kPixels][i % kPixels], arguments_.shortcut,
                                                             {nearest_row(i % kPixels), 0, 0}, channel(i / kPixels));
        end_basic_block(turn_.segment.rows);  // or each load moves down to its use, past the products
      }
    };
    compute(values, meanwhile, fetch, [&](int group, int pixel, EightChannels& added) BNNRT_INLINE {
      if constexpr (kPlainShortcut<Layer>) {
        return fetched.at[group][pixel].read(added);
      } else {
        for (float& value : added) value = 0;
        if constexpr (kShortcut.port.present())
          read_pooled<kShortcut>(added, arguments_.shortcut, Rows::site_of(nearest_row(pixel)), channel(group));
        return as_halves(added);
      }
    });
  }

  // With an earlier layer's values for a shortcut. Its channels are dealt to the teams as this layer's are.
  template <Port kEarlier, int Groups>
  __forceinline__ void run(Values& values, auto meanwhile, Stream<kEarlier, Groups, kPixels> earlier) const {
    constexpr int kFirst = kShortcut.first / 32 / kOwners,
                  kSpan = kShortcut.span == kShortcut.port.channels ? Groups : kShortcut.span / 32 / kOwners;
    const auto exchange = [&]() BNNRT_INLINE {
      if (const u32 place = strip_.place(Layer::lag);
          Layer::lag > Layer::shortcut_lag && int(place) < Layer::lag - Layer::shortcut_lag)
        earlier.exchange(turn_.memory + Layer::park_offset, place / strip_.kRows * Tile::across + turn_.share);
      meanwhile();
    };
    compute(
        values, exchange, [](int) {},
        [&](int group, int pixel, EightChannels& added) BNNRT_INLINE {
          if (u32(group - kFirst) < kSpan) return earlier.at[(group - kFirst) % Groups][pixel].read(added);
          for (float& value : added) value = 0;
          return uint4{};
        });
  }

 private:
  int channel(int group) const { return 32 * turn_.word(group, Block::cluster) + threadIdx.x % 4 * 8; }
  int column(int group) const { return 32 * (turn_.share * Layer::groups + group); }  // among the block's constants
  int row(int pixel) const { return strip_.row + strip_.pixel(pixel); }
  int nearest_row(int pixel) const { return turn_.segment.nearest(row(pixel)); }

  // In passes of Layer::task_columns. `fetch(group)` starts on the shortcut of the pass that begins with that group.
  __forceinline__ void compute(Values& values, auto meanwhile, auto fetch, auto shortcut) const {
    const int own_class = strip_.template border_class<Layer>();
    Counts<Layer, Constants, kPixels> counts;
    u32 words[kPlanes][Layer::groups];
    unrolled<Layer::groups / kAtOnce>([&](auto pass) BNNRT_INLINE {
      constexpr int kFirst = pass * kAtOnce;
      // The ones follow the first pass's filters. wgmma takes columns in sixteens, so it reads eight more, of anything.
      constexpr int kCounting = pass == 0 ? Layer::counting_columns : 0, kColumns = Layer::task_columns + 2 * kCounting;
      const int first_column = column(kFirst) + (turn_.share + 1) * Layer::counting_columns - kCounting;
      const Product<Block::unit, Layer::math, kColumns, Constants::kChunks> product(constants_.filters +
                                                                                    first_column * Constants::kChunks);
      u32 sums[Tile::tiles][kColumns / 2];
      fetch(kFirst);
      if constexpr (A::kBits)
        Products::template from_ring<Block::unit, decltype(counts)::kNeedsOnes && pass == 0 && !kCounting>(
            product, sums, counts.ones, turn_, strip_);
      else
        Products::from_image(product, sums, arguments_.inputs[0], turn_, strip_);
      if constexpr (pass == 0) meanwhile();
      for (int i = 0; i < kPixels; ++i)
        counts.classes[i] = Constants::kClasses > 1 ? pure_shuffle(own_class, strip_.pixel(i)) : 0;
      for (auto& tile : sums) product.finish(tile);
      for (int i = 0; i < kCounting / 2 * Tile::tiles; ++i)
        counts.ones[i / 4][i % 4] = sums[i / 4][Layer::task_columns / 2 + i % 4];
      unrolled<kAtOnce>([&](auto part) BNNRT_INLINE {
        constexpr int kGroup = kFirst + part;
        EightChannels v[kPixels];
#pragma unroll
        for (int i = 0; i < 8 * kPixels; ++i)
          v[i / 8][i % 8] = __uint_as_float(sum_at(sums[i / 16], part, i / 8 % 2, i % 8));
        uint4 halves[kPixels];
        if constexpr (Layer::half_sums)
          counts.complete(halves, v, constants_, column(kGroup) + threadIdx.x % 4 * 8);
        else if constexpr (A::kBits)
          counts.complete(v, constants_, column(kGroup) + threadIdx.x % 4 * 8);
        u32 signs[kPlanes] = {};
        finish<kGroup>(values, signs, v, halves, shortcut);
        if constexpr (Layer::bits.present())
          for (int plane = 0; plane < kPlanes; ++plane)
            words[plane][kGroup] = transposed_bytes(signs[plane]) ^ constants_.below[column(kGroup) / 32];
      });
    });
    if constexpr (Layer::bits.present()) store_bits(words);
  }

  template <int Group>
  __forceinline__ void finish(Values& values, u32 (&signs)[kPlanes], EightChannels (&v)[kPixels],
                              uint4 (&halves)[kPixels], auto shortcut) const {
    if constexpr (Layer::integer_sign) {  // the offsets have taken away the thresholds
#pragma unroll
      for (int i = kPixels - 1; i >= 0; --i)
        signs[0] = Layer::half_sums ? shift_in_top_bits(signs[0], halves[i]) : shift_in_top_bits(signs[0], v[i]);
      signs[0] = ~signs[0];
    } else {
      apply_steps<Layer, Constants::kColumns, Layer::half_sums>(
          v, halves, signs, &constants_.table[0][column(Group) + threadIdx.x % 4 * 8],
          [&](int pixel, EightChannels& added) BNNRT_INLINE { return shortcut(Group, pixel, added); });
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        values.at[Group][i].set(v[i], halves[i]);
        if constexpr (Layer::stores_values)
          if (turn_.segment.stores(row(i)))
            write_eight<Rows::addressed(Layer::values)>(arguments_.values, Rows::site_in(Layer::values, row(i)),
                                                        channel(Group), v[i], halves[i]);
      }
    }
  }

  // After the quad's transposition, lane t has the words of its pixel t.
  __forceinline__ void store_bits(const u32 (&words)[kPlanes][Layer::groups]) const {
    constexpr Ring kRing = Layer::bits_ring;
    constexpr int kWords = Layer::bits.words(), kTogether = gcd(Tile::unit, kWords);
    constexpr int kRingWords = Layer::bits.positional() ? 4 * kRing.chunks() : kWords;
    const RingWriter<Tile, kRing, Block::cluster> ring(turn_, strip_, written_);
    const int pixel = strip_.pixel(threadIdx.x % 4), own = strip_.row + pixel;
#pragma unroll
    for (int i = 0; i < kPlanes * Layer::groups; i += kTogether) {
      const int plane = i / Layer::groups, group = i % Layer::groups, word = turn_.word(group, Block::cluster);
      if (threadIdx.x % 4 >= kPixels || (Layer::groups * kOwners > kWords && word >= kWords)) continue;
      if constexpr (kRing.present())
        ring.template write<kTogether>(pixel, plane * kRingWords + word, words[plane] + group);
      if constexpr (Layer::stores_bits)
        if (turn_.segment.stores(own))
          store_words<kTogether>(arguments_.bits + i64(own) * Layer::bits.depth() + plane * kWords + word,
                                 words[plane] + group);
    }
    if constexpr (kRing.present() && Block::cluster > 1) ring.expect_the_rest(kPlanes * words_of_others(kWords));
  }

  // Of a pixel's words, those that the cluster's other blocks own.
  static __forceinline__ int words_of_others(int words) {
    constexpr int kRun = Tile::unit * Tile::across, kRound = kRun * Block::cluster;
    return words - words / kRound * kRun - max(0, min(words % kRound - int(blockIdx.y) * kRun, kRun));
  }

  static __forceinline__ u32 transposed_bytes(u32 word) {
    word = __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 1), threadIdx.x & 1 ? 0x3715 : 0x6240);
    return __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 2), threadIdx.x & 2 ? 0x3276 : 0x5410);
  }

  const Arguments<1>& arguments_;
  const Constants& constants_;
  const Turn<Tile>& turn_;
  const Strip<Tile>& strip_;
  Barrier& written_;  // of its bits, in a cluster
};
