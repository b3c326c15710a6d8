// A whole Winograd layer in one kernel: F(2×2, 3×3), and the forms that transform down the height alone.
//
// Mapping: a block takes a tile for every eight threads, by kColumns channels. For each slab, every thread transforms
// two channels of one tile into shared memory, and every warp multiplies one point by 32 filters that no other warp
// needs.
// Bound: the input transform and its two barriers a slab, which every block of columns repeats.
//
// Where the width stays direct, tiles run along whole padded lines, so that a tap is a shift by one row; the last two
// tiles of a line, and of a block, are then only read.
#pragma once

#include "mainloop/winograd.cuh"

template <BlockShape Block, WinogradLayer Layer>
class WinogradFused {
  using Stored = Domain<Layer::math>;
  using A = Fragments<Stored>;
  static constexpr Port kInput = Layer::input;
  static constexpr int kHigh = Layer::y.points, kWide = Layer::x.points, kPoints = kHigh * kWide, kTaps = Layer::x.taps;
  static constexpr int kRows = Block::threads / 8, kColumns = Block::threads / kPoints;
  static constexpr int kSlabs = ceil_div(kInput.channels, 16), kChunks = 2 * kTaps * kSlabs * Stored::filter_parts;
  static constexpr int kLine = ceil_div(Layer::width, Layer::x.outputs) + kTaps - 1;
  static constexpr int kPerImage = ceil_div(Layer::height, Layer::y.outputs) * kLine, kYield = kRows - (kTaps - 1);
  static_assert(kRows % 16 == 0);

  using InputTile = Pair<kInput.half()>[kHigh][kWide];
  using Sums = u32[kRows / 16][16];
  static constexpr bool kFetchEarly = sizeof(InputTile) <= 64;  // more would not fit beside the sums

  union Shared {
    char slab[kPoints][kRows + kTaps - 1][Stored::kSlabBytes];
    float products[kPoints][16][kColumns + 4];
  };
  static_assert(sizeof(Shared) <= Block::shared_bytes);

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), point = warp % kPoints, group = warp / kPoints;
    const i64 column = i64(point) * Layer::filter_columns + blockIdx.y * kColumns + 32 * group;
    const char* filters = arguments.filters + column * kChunks * 16 + threadIdx.x % 32 * 4;
    release_next_kernel();
    const Reader reader(arguments);
    await_previous_kernel();

    Sums sums = {};
    InputTile tile;
    if constexpr (kFetchEarly) reader.fetch(tile, 0);
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; ++slab) {
      if constexpr (!kFetchEarly) reader.fetch(tile, slab);
      spread(shared, tile);
      if constexpr (kFetchEarly) reader.fetch(tile, slab + 1);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        typename A::Filters b;
        A::template fetch_filters<kChunks>(b, filters, tap * kSlabs + slab);
        if (tap == 0) __syncthreads();
        multiply(sums, shared_address(shared.slab[point][tap]), b);
      }
      __syncthreads();
    }
    unrolled<kRows / 16>([&](auto block) BNNRT_INLINE {
      for (int half = 0; half < 2; ++half) {
        EightChannels v;
        for (int i = 0; i < 8; ++i) v[i] = __uint_as_float(sum_at(sums[block], 0, half, i));
        write_eight(&shared.products[point][threadIdx.x % 32 / 4 + 8 * half][32 * group + threadIdx.x % 4 * 8], v);
      }
      __syncthreads();
      finish(arguments, shared, 16 * block);
      __syncthreads();
    });
  }

 private:
  // The first output pixel of one of this block's rows.
  static Site site_of(int row) {
    const u32 index = blockIdx.x * kYield + row;
    return {int(index / kPerImage), int(index % kPerImage / kLine * Layer::y.outputs),
            int(index % kLine * Layer::x.outputs)};
  }

  // This thread's tile of the input. Whatever lies past the image, its channels or the batch is zero.
  class Reader {
   public:
    __forceinline__ explicit Reader(const Arguments<1>& arguments) {
      const Site site = site_of(threadIdx.x / 8);
      const Site corner{site.image, site.y - Layer::window.y.before, site.x - Layer::window.x.before};
      corner_ = arguments.inputs[0] + offset_of<kInput>(corner, threadIdx.x % 8 * 2);
#pragma unroll
      for (int i = 0; i < kPoints; ++i)
        inside_ |= u32(site.image < arguments.batch && kInput.contains(corner.y + i / kWide, corner.x + i % kWide))
                   << i;
    }

    __forceinline__ void fetch(InputTile& tile, int slab) const {
      const int channel = 16 * slab + threadIdx.x % 8 * 2;
      const u32 inside[] = {channel < kInput.channels ? inside_ : 0, channel + 1 < kInput.channels ? inside_ : 0};
#pragma unroll
      for (int i = 0; i < kPoints; ++i) {
        const char* from = corner_ + slab * kInput.offset(0, 0, 16) + kInput.offset(i / kWide, i % kWide, 0);
        auto& words = tile[i / kWide][i % kWide].words;
        if constexpr (kInput.channels_last && kInput.channels % 2 == 0) {
          load_if<sizeof words>(words, from, inside[0], 1 << i);
        } else {
          u32 each[2];
          for (int c = 0; c < 2; ++c)
            load_if<kInput.element_bytes()>(each + c, from + kInput.offset(0, 0, c), inside[c], 1 << i);
          if constexpr (kInput.half())
            words[0] = each[0] | each[1] << 16;
          else
            words[0] = each[0], words[1] = each[1];
        }
      }
    }

   private:
    const char* corner_;
    u32 inside_ = 0;
  };

  static __forceinline__ void spread(Shared& shared, const InputTile& tile) {
    constexpr Axis kY = Layer::y, kX = Layer::x;
    float d[2][kHigh][kWide], v[2][kHigh][kWide];
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      for (int i = 0; i < kPoints; ++i) d[c][i / kWide][i % kWide] = tile[i / kWide][i % kWide][c];
      transform(v[c], d[c], kY.forward, kX.forward);
    }
#pragma unroll
    for (int i = 0; i < kPoints; ++i)
      Stored::write_pair(shared.slab[i][0] + threadIdx.x * 2 * Stored::kBytes, v[0][i / kWide][i % kWide],
                         v[1][i / kWide][i % kWide]);
  }

  static __forceinline__ void multiply(Sums& sums, u32 rows, const typename A::Filters& b) {
#pragma unroll
    for (int block = 0; block < kRows / 16; ++block) {
      u32 loaded[2][Stored::kRegisters], a[A::kParts][4];
      for (int half = 0; half < 2; ++half)
        load<4 * Stored::kBytes>(
            loaded[half], rows + (16 * block + 8 * half) * Stored::kSlabBytes + threadIdx.x % 32 * 4 * Stored::kBytes);
      A::split(a, loaded, 0);
      A::template multiply_alone<Block::unit>(sums[block], a, b);
    }
  }

  // For sixteen rows. A thread takes eight channels of one output pixel, and a warp the same pixel of its tiles.
  static __forceinline__ void finish(const Arguments<1>& arguments, const Shared& shared, int first_row) {
    constexpr int kOutputs = Layer::y.outputs * Layer::x.outputs, kAcross = kColumns / 8;
#pragma unroll 1
    for (int item = threadIdx.x; item < kOutputs * 16 * kAcross; item += Block::threads) {
      const int output = item / kAcross / 16, row = item / kAcross % 16, eight = blockIdx.y * kAcross + item % kAcross;
      Site site = site_of(first_row + row);
      site.y += output / Layer::x.outputs, site.x += output % Layer::x.outputs;
      if (first_row + row >= kYield || site.image >= arguments.batch || site.y >= Layer::height ||
          site.x >= Layer::width || eight >= kEights<Layer>)
        continue;
      EightChannels v[1] = {};
      unrolled<kOutputs>([&](auto which) BNNRT_INLINE {
        constexpr int kDown = which / Layer::x.outputs, kAlong = which % Layer::x.outputs;
        if (which != output) return;
        unrolled<kPoints>([&](auto point) BNNRT_INLINE {
          constexpr float kWeight =
              Layer::y.backward.at[kDown][point / kWide] * Layer::x.backward.at[kAlong][point % kWide];
          if constexpr (kWeight != 0) {
            EightChannels m;
            read_eight(m, &shared.products[point][row][item % kAcross * 8]);
            for (int i = 0; i < 8; ++i) v[0][i] = fmaf(kWeight, m[i], v[0][i]);
          }
        });
      });
      finish_eight<Layer>(arguments, v, {site}, {true}, eight);
    }
  }
};
