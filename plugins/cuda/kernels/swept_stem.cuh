// A 7x7 stem of stride 2 with its max-pool, for sm_90a and large batches. It gives the bits of pooled_stem.cuh.
//
// Mapping: the operands trade places. A team keeps 64 filters in its registers, and sweeps down a strip of an image,
// one product for each line. A lane sums two channels over Tile::pairs pairs of neighbouring pixels, so it pools them
// by itself, and nothing is computed twice. A second team serves it: that stages the next lines, and finishes the
// pooled sums. They meet once a line. A block has two such crews, so that one multiplies while the other pools. Bound:
// the tensor cores, or with one product for each slice, shared memory's bandwidth.
#pragma once

#include "epilogue/epilogue.cuh"
#include "kernels/pointwise.cuh"
#include "mainloop/stem_lines.cuh"

BNNRT_CONCEPT(SweptTile, Its::pairs, Its::strips, Its::pitch, Its::parts, Its::filter_parts, Its::registers);

template <BlockShape Block, ProductLayer Layer, PointwiseLayer Pool, SweptTile Tile>
class SweptStem {
  using Ring = StemRing<Layer, Tile>;
  using Product = Wgmma<Math::kHalf, 8 * Tile::pairs>;
  using Filters = u32[Ring::kSlices][Tile::filter_parts][4];
  static constexpr int kCrews = 2, kServingRegisters = 256 - Tile::registers;
  static_assert(Block::unit == Unit::kWarpgroup && Block::threads == 256 * kCrews);
  static_assert(!Layer::bits.present() && !Layer::shortcut.port.present());

  struct Shared {
    Ring rings[kCrews];
    uint4 zeros[Ring::kRowChunks];
    float4 pooled[kCrews][Tile::pairs][8][2][4];  // by pair, eight of channels, `four_of`, and lane of a quad
    float table[most(1, kTableRows<Layer>)][64], pool_table[most(1, kTableRows<Pool>)][Pool::columns];
    u32 pool_masks[Pool::columns / 32];
  };
  static_assert(sizeof(Shared) <= Block::shared_bytes);

 public:
  static __forceinline__ void run(const FusedArguments<2>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int team = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0), crew = team % kCrews;
    release_next_kernel();
    copy_table<Layer>(shared.table, arguments.layers[0].table + 64 * blockIdx.y);
    copy_table<Pool>(shared.pool_table, arguments.layers[1].table);
    if (Pool::bits.present() && threadIdx.x < Pool::columns / 32)
      shared.pool_masks[threadIdx.x] = arguments.layers[1].masks[threadIdx.x];
    if (threadIdx.x < Ring::kRowChunks) shared.zeros[threadIdx.x] = {};
    publish_to_engines();
    __syncthreads();
    if (team < kCrews) {
      claim_registers<Tile::registers>();
      Filters filters;
      fetch(filters, arguments.layers[0].filters);
      each_sweep(arguments, crew,
                 [&](Site first, int count) BNNRT_INLINE { sweep(shared, crew, filters, first.y, count); });
    } else {
      shed_registers<kServingRegisters>();
      await_previous_kernel();
      each_sweep(arguments, crew,
                 [&](Site first, int count) BNNRT_INLINE { serve(arguments, shared, crew, first, count); });
    }
  }

 private:
  // The crews share the pooled lines of all strips evenly. A later strip's first window lacks its left pixel, so the
  // strip before has that one too.
  static __forceinline__ void each_sweep(const Batch& arguments, int crew, auto body) {
    const u32 lines = arguments.batch * Tile::strips * Pool::height, crews = kCrews * gridDim.x;
    const u32 own = crew * gridDim.x + blockIdx.x, share = lines / crews, more = lines % crews;
    u32 line = own * share + min(own, more);
#pragma unroll 1
    for (const u32 end = line + share + (own < more); line < end;) {
      const u32 strip = line / Pool::height, count = min(end, (strip + 1) * Pool::height) - line;
      body(Site{int(strip / Tile::strips), int(line % Pool::height), int(strip % Tile::strips * (4 * Tile::pairs - 1))},
           count);
      line += count;
    }
  }

  // Odd eights have their fours the other way round, and so in other banks.
  static u32 four_of(u32 eight, u32 four) { return (eight ^ four) % 2; }

  // Rows g and g + 8 of a warp are neighbouring channels. They lie as `in_blocks` in problems/operands.py puts them.
  static __forceinline__ void fetch(Filters& filters, const char* arranged) {
    constexpr int kChunks = 2 * Ring::kSlices * Tile::filter_parts;
    const u32 channel = 64 * blockIdx.y + threadIdx.x % 128 / 4 * 2;
    const u32 block = channel / 32 * 4 + channel % 8 / 2, column = channel % 32 / 8 * 2;
    const u32* words = reinterpret_cast<const u32*>(arranged) + (block * kChunks * 8 + column) * 4 + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i)
      filters[i / 4 / Tile::filter_parts][i / 4 % Tile::filter_parts][i % 4] = words[i / 2 * 32 + i % 2 * 4];
  }

  static __forceinline__ void sweep(Shared& shared, int crew, const Filters& filters, int first, int count) {
    u32 top = Ring::kLead * Ring::kPlanes;
    const auto take_line = [&](bool overwrites, auto with_window) BNNRT_INLINE {
      u32 sums[4 * Tile::pairs];
      sync_threads<256>(crew);
      multiply(sums, filters, shared.rings[crew], top, shared.zeros);
      top = Ring::wrapped(top + 2 * Ring::kPlanes);
      Product::finish(sums);
      if (overwrites) sync_threads<256>(kCrews + crew);  // the pooled line before has been read
      pool_line(sums, with_window);
      end_basic_block(top);  // or the pooling moves past the next products, and both lines' sums must be held
    };
    const auto both_larger = [](float2 a, float2 b) { return float2{larger(a.x, b.x), larger(a.y, b.y)}; };
    float2 best[Tile::pairs];
    take_line(false, [&](int pair, float2 own) BNNRT_INLINE { best[pair] = own; });
    if (first == 0)
      for (float2& own : best) own.x = own.y = __uint_as_float(0xFF800000);
#pragma unroll 1
    for (int line = 0; line < count; ++line) {
      take_line(false, [&](int pair, float2 own) BNNRT_INLINE { best[pair] = both_larger(best[pair], own); });
      take_line(line > 0, [&](int pair, float2 own) BNNRT_INLINE {
        float4& four = shared.pooled[crew][pair][threadIdx.x % 128 / 16][four_of(threadIdx.x / 16, threadIdx.x / 8)]
                                    [threadIdx.x % 4];
        reinterpret_cast<float2*>(&four)[threadIdx.x / 4 % 2] = both_larger(best[pair], own);
        best[pair] = own;
      });
    }
    sync_threads<256>(crew);
  }

  // A pooled line is finished in two halves, while the next one's two lines multiply.
  static __forceinline__ void serve(const FusedArguments<2>& arguments, Shared& shared, int crew, Site first,
                                    int count) {
    constexpr Window kWindow = Layer::window;
    constexpr bool kFetchesEarly = kServingRegisters >= 80;
    const Buffers<1>& stem = arguments.layers[0];
    Buffers<1> pool = arguments.layers[1];
    pool.table = shared.pool_table[0], pool.masks = shared.pool_masks;
    const SampleScale scale = Tile::parts > 1 ? SampleScale(stem.transformed, first.image) : SampleScale();
    StemLines<Layer, Tile> lines(shared.rings[crew], stem.inputs[0] + first.image * Layer::input.bytes(),
                                 kWindow.y.input(2 * first.y - 1, 0), 4 * first.x - 4, scale.of_pixels);
    lines.fetch();
#pragma unroll 1
    for (int line = -ceil_div(kWindow.y.size, 2); line <= 2 * count + 2; ++line) {
      if (line >= 0 && line <= 2 * count + 1) sync_threads<256>(crew);
      if (line < 2 * count) lines.store();
      if constexpr (kFetchesEarly) lines.fetch();
      if (line > 2) finish(pool, shared, crew, {first.image, first.y + (line - 3) / 2, first.x}, line % 2 ? 0 : 8, scale.of_sums);
      if (line > 2 && line <= 2 * count && line % 2 == 0) arrive_among<256>(kCrews + crew);
      if constexpr (!kFetchesEarly) lines.fetch();
    }
  }

  // In the order of `Fragments::multiply`.
  static __forceinline__ void multiply(u32 (&sums)[4 * Tile::pairs], const Filters& filters, const Ring& ring, u32 top,
                                       const void* zeros) {
    Product::begin();
    unrolled<Ring::kSlices * Tile::parts * Tile::filter_parts>([&](auto index) BNNRT_INLINE {
      constexpr int kSlice = index / Tile::filter_parts / Tile::parts, kPart = index / Tile::filter_parts % Tile::parts;
      if constexpr (constexpr int kFilterPart = index % Tile::filter_parts; kPart + kFilterPart < 2)
        Product::template issue<(index > 0)>(sums, filters[kSlice][kFilterPart], ring.slice(top, kSlice, kPart, zeros));
    });
    Product::commit();
  }

  // A window is a pair and the pixel before it. In the pool's padding, that repeats the next one.
  static __forceinline__ void pool_line(const u32 (&sums)[4 * Tile::pairs], auto with_window) {
    const auto sum = [&](int pair, int half, int pixel) { return __uint_as_float(sums[4 * pair + 2 * half + pixel]); };
    float before[2];
    for (int half = 0; half < 2; ++half) {
      const float lent = __shfl_up_sync(kWholeWarp, sum(Tile::pairs - 1, half, 1), 1);
      before[half] = threadIdx.x % 4 ? lent : sum(0, half, 0);
    }
#pragma unroll
    for (int pair = Tile::pairs - 1; pair >= 0; --pair) {
      const auto largest = [&](int half) {
        return larger(larger(sum(pair, half, 0), sum(pair, half, 1)), pair ? sum(pair - 1, half, 1) : before[half]);
      };
      with_window(pair, float2{largest(0), largest(1)});
    }
  }

  // A thread takes the same eight channels of every fourth pair.
  static __forceinline__ void finish(const Buffers<1>& buffers, const Shared& shared, int crew, Site first, int first_pair, float unit) {
    const int eight = threadIdx.x % 32 / 4, t = threadIdx.x % 4, warp = threadIdx.x / 32 % 4;
    if (8 * blockIdx.y + eight >= kEights<Pool>) return;
    constexpr int kPixels = kServingRegisters >= 80 ? 2 : 1;
#pragma unroll 1
    for (int turn = first_pair; turn + warp < min(first_pair + 8, Tile::pairs); turn += 4 * kPixels) {
      EightChannels v[kPixels];
      Site sites[kPixels];
      bool live[kPixels];
      for (int i = 0; i < kPixels; ++i) {
        const int pair = min(turn + 4 * i + warp, Tile::pairs - 1), x = first.x + t * Tile::pairs + pair;
        for (int c = 0; c < 8; c += 4)
          reinterpret_cast<float4&>(v[i][c]) = shared.pooled[crew][pair][eight][four_of(eight, c / 4)][t];
        for (float& value : v[i]) value = Tile::parts > 1 ? value * unit : value;
        live[i] = turn + 4 * i + warp < Tile::pairs && x < Pool::width && (Tile::strips == 1 || x > first.x || x == 0);
        sites[i] = {first.image, first.y, min(x, Pool::width - 1)};
      }
      u32 no_signs[1];
      uint4 halves[kPixels];
      apply_steps<Layer, 64>(v, halves, no_signs, shared.table[0] + 8 * eight,
                             [](int, EightChannels&) { return uint4{}; });
      if constexpr (Layer::values.half())
        for (int i = 0; i < kPixels; ++i) widen(v[i], halves[i]);
      finish_eight<Pool>(buffers, v, sites, live, 8 * blockIdx.y + eight);
    }
  }
};
