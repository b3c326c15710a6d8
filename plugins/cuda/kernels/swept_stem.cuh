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
  static constexpr int kCrews = 2, kFours = ceil_div(Tile::pairs, 4);
  static_assert(Block::unit == Unit::kWarpgroup && Block::threads == 256 * kCrews);
  static_assert(!Layer::bits.present() && !Layer::shortcut.port.present() && !Pool::shortcut.port.present());

  // To the steps, a lane's two channels in four pixels are eight channels. So each pair of columns is repeated.
  struct Shared {
    Ring rings[kCrews];
    uint4 zeros[Ring::kRowChunks];
    float table[most(1, kTableRows<Layer>)][256], pool_table[most(1, kTableRows<Pool>)][256];
  };
  static_assert(sizeof(Shared) <= Block::shared_bytes);

 public:
  static __forceinline__ void run(const FusedArguments<2>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int team = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0), crew = team % kCrews;
    release_next_kernel();
    repeat_columns<Layer>(shared.table, arguments.layers[0].table);
    repeat_columns<Pool>(shared.pool_table, arguments.layers[1].table);
    if (threadIdx.x < Ring::kRowChunks) shared.zeros[threadIdx.x] = {};
    publish_to_engines();
    __syncthreads();
    if (team < kCrews) {
      claim_registers<Tile::registers>();
      Filters filters;
      fetch(filters, arguments.layers[0].filters);
      await_previous_kernel();
      each_sweep(arguments, crew,
                 [&](Site first, int count) BNNRT_INLINE { sweep(arguments, shared, crew, filters, first, count); });
    } else {
      shed_registers<256 - Tile::registers>();
      await_previous_kernel();
      each_sweep(arguments, crew, [&](Site first, int count) BNNRT_INLINE {
        stage(arguments.layers[0], shared.rings[crew], crew, first, count);
      });
    }
  }

 private:
  template <class Own>
  static __forceinline__ void repeat_columns(auto& to, const float* table) {
    for (int i = threadIdx.x; i < 256 * kTableRows<Own>; i += Block::threads)
      to[i / 256][i % 256] = table[i / 256 * Own::columns + 64 * blockIdx.y + i % 256 / 8 * 2 + i % 2];
  }

  static __forceinline__ SampleScale scale_of(const Buffers<1>& stem, int image) {
    if constexpr (Tile::parts > 1)
      return {stem.transformed, image};
    else
      return {};
  }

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

  static __forceinline__ void stage(const Buffers<1>& stem, Ring& ring, int crew, Site first, int count) {
    constexpr Slide kDown = Layer::window.y;
    StemLines<Layer, Tile> lines(ring, stem.inputs[0] + first.image * Layer::input.bytes(),
                                 kDown.input(2 * first.y - 1, 0), 4 * first.x - 4,
                                 scale_of(stem, first.image).of_pixels);
    lines.fetch();
#pragma unroll 1
    for (int line = -ceil_div(kDown.size, 2); line < 2 * count; ++line) {
      if (line >= 0) sync_threads<256>(crew);
      lines.store(), lines.fetch();
    }
    sync_threads<256>(crew), sync_threads<256>(crew);  // the last line has begun, and then it has ended
  }

  static __forceinline__ void sweep(const FusedArguments<2>& arguments, const Shared& shared, int crew,
                                    const Filters& filters, Site site, int count) {
    const float unit = scale_of(arguments.layers[0], site.image).of_sums;
    u32 top = Ring::kLead * Ring::kPlanes;
    const auto take_line = [&](auto with_window) BNNRT_INLINE {
      u32 sums[4 * Tile::pairs];
      sync_threads<256>(crew);
      multiply(sums, filters, shared.rings[crew], top, shared.zeros);
      top = Ring::wrapped(top + 2 * Ring::kPlanes);
      Product::finish(sums);
      pool_line(sums, with_window);
      end_basic_block(top);  // or the pooling moves past the next products, and both lines' sums must be held
    };
    float best[2 * Tile::pairs];  // by pixel, and then by channel
    take_line([&](int i, float own) BNNRT_INLINE { best[i] = own; });
    if (site.y == 0)
      for (float& own : best) own = __uint_as_float(0xFF800000);
#pragma unroll 1
    for (const int end = site.y + count; site.y < end; ++site.y) {
      EightChannels v[kFours] = {};
      take_line([&](int i, float own) BNNRT_INLINE { best[i] = larger(best[i], own); });
      take_line([&](int i, float own) BNNRT_INLINE { v[i / 8][i % 8] = larger(best[i], own), best[i] = own; });
      finish(arguments.layers[1], shared, v, site, unit);
    }
    sync_threads<256>(crew);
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
    for (int i = 2 * Tile::pairs - 1; i >= 0; --i) {
      const int pair = i / 2, half = i % 2;
      with_window(i,
                  larger(larger(sum(pair, half, 0), sum(pair, half, 1)), pair ? sum(pair - 1, half, 1) : before[half]));
    }
  }

  static __forceinline__ void finish(const Buffers<1>& pool, const Shared& shared, EightChannels (&v)[kFours],
                                     Site first, float unit) {
    const int quad = threadIdx.x % 128 / 4, channel = 64 * blockIdx.y + 2 * quad;
    const int x = first.x + threadIdx.x % 4 * Tile::pairs;
    const auto live = [&](int pixel) {
      constexpr bool kFull = Tile::strips == 1 && Pool::width == 4 * Tile::pairs;
      return pixel < Tile::pairs && (kFull || (x + pixel < Pool::width && (x + pixel > first.x || first.x == 0)));
    };
    const auto no_shortcut = [](int, EightChannels&) { return uint4{}; };
    u32 no_signs[1], signs[Pool::bits.planes()] = {};
    uint4 halves[kFours];
    if constexpr (Tile::parts > 1)
      for (int i = 0; i < 8 * kFours; ++i) v[i / 8][i % 8] *= unit;
    apply_steps<Layer, 256>(v, halves, no_signs, shared.table[0] + 8 * quad, no_shortcut);
    if constexpr (Layer::values.half())
      for (int i = 0; i < kFours; ++i) widen(v[i], halves[i]);
    const uint4(&rounded)[kFours] = halves;
    uint4 stepped[kFours];
    apply_steps<Pool, 256>(v, stepped, signs, shared.pool_table[0] + 8 * quad, no_shortcut);
    if constexpr (Pool::values.present()) {
      constexpr bool kUnchanged = Layer::values.half() && kStepCount<Pool> == Pool::bits.present();
      char* to = pool.values + offset_of<Pool::values>({first.image, first.y, x}, channel);
#pragma unroll
      for (int pixel = 0; pixel < Tile::pairs; ++pixel, to += Pool::values.offset(0, 1, 0)) {
        if (!live(pixel) || (Pool::channels % 64 && channel >= Pool::channels)) continue;
        if constexpr (Pool::values.half())
          *reinterpret_cast<u32*>(to) = (&(kUnchanged ? rounded : stepped)[pixel / 4].x)[pixel % 4];
        else
          *reinterpret_cast<float2*>(to) = {v[pixel / 4][pixel % 4 * 2], v[pixel / 4][pixel % 4 * 2 + 1]};
      }
    }
    if constexpr (Pool::bits.present()) {
      const int sixteen = channel / 16, pixel = quad % 8;
      const u32 below = reinterpret_cast<const u16*>(pool.masks)[sixteen];
      u16* to =
          reinterpret_cast<u16*>(pool.bits) + offset_of<Pool::bits>({first.image, first.y, x + pixel}, 0) / 2 + sixteen;
#pragma unroll
      for (int plane = 0; plane < Pool::bits.planes(); ++plane) {
        const u32 both = transposed_pairs(signs[plane]);
        for (int i = 0; i < 2; ++i)
          if (live(pixel + 8 * i) && sixteen < 2 * Pool::bits.words())
            to[2 * (8 * i * Pool::bits.depth() + plane * Pool::bits.words())] = both >> 16 * i ^ below;
      }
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
};
