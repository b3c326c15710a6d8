// The 36 matrix products of F(4×4, 3×3), from the domain to the domain.
//
// Mapping: as in resident_conv.cuh, a block keeps Tile::columns filters in shared memory and each of its teams takes 64
// rows by itself. The blocks of a column share all points' rows evenly, so each changes its filters only once or twice;
// those of the other columns read the same rows at the same time, and meet in the L2 cache.
// Bound: memory in half precision, since the domain is 36/16 of the image; the tensor cores in three bfloat16 parts.
#pragma once

#include "mainloop/winograd.cuh"
#include "ptx/copy.cuh"

BNNRT_CONCEPT(DomainLayer, Its::math, Its::tiles, Its::slabs, Its::product_slabs, Its::filter_columns);
BNNRT_CONCEPT(DomainTile, Its::columns, Its::teams, Its::stage_slices);

template <BlockShape Block, DomainLayer Layer, DomainTile Tile>
class WinogradProducts {
  using Stored = Domain<Layer::math>;
  using A = Fragments<Stored>;
  static constexpr int kPoints = 36, kSlices = Tile::stage_slices, kStages = Layer::slabs / kSlices;
  static constexpr int kChunks = 2 * Layer::slabs * Stored::filter_parts, kSliceBytes = 8 * Stored::kSlabBytes;
  static constexpr i64 kPointBytes = i64(Layer::filter_columns) * kChunks * 16;
  // With so few tiles the filters outweigh the rows, and the next ones are asked for early if the L2 cache has room.
  static constexpr int kFewTiles = kPoints * kPointBytes <= 32 << 20 ? 12 : 0;
  static_assert(Layer::slabs % kSlices == 0);

  using Loaded = u32[2][kSlices * Stored::kRegisters];
  using Sums = u32[Tile::columns / 2];

  struct Shared {
    uint4 filters[Tile::columns * kChunks];
    BlockCopy copy;
  };
  static_assert(sizeof(Shared) <= Block::shared_bytes);

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    const int tiles = ceil_div(arguments.batch * Layer::tiles, 64);
    const u32 blocks = working_blocks(tiles);
    if (Stored::kHalf && blockIdx.x >= blocks) return;
    const int begin = i64(kPoints * tiles) * blockIdx.x / blocks,
              end = i64(kPoints * tiles) * (blockIdx.x + 1) / blocks;
    release_next_kernel();
    for (int point = begin / tiles, round = 0; max(begin, point * tiles) < end; ++point, ++round) {
      const char* filters = arguments.filters + point * kPointBytes + blockIdx.y * sizeof shared.filters;
      if (round > 0) __syncthreads();
      shared.copy.start(shared.filters, filters, sizeof shared.filters, round);
      __syncthreads();
      if (tiles <= kFewTiles && (point + 1) * tiles < end)
        for (int at = 128 * threadIdx.x; at < sizeof shared.filters; at += 128 * blockDim.x)
          prefetch_to_l2(filters + kPointBytes + at);
      await_previous_kernel();
      const int first = max(begin - point * tiles, 0) + warp / 4, last = min(end - point * tiles, tiles);
      walk(arguments, shared, round, point, 64 * first + warp % 4 * 16, 64 * last);
    }
  }

 private:
  // Where rows are few, it pays to leave up to a fifth of the blocks idle, so that none changes its large filters.
  static u32 working_blocks(int tiles) {
    const u32 even = gridDim.x / kPoints * kPoints;
    return Stored::kHalf && sizeof(Shared) > 64 << 10 && tiles <= 32 && 5 * even >= 4 * gridDim.x ? even : gridDim.x;
  }

  static __forceinline__ void walk(const Arguments<1>& arguments, const Shared& shared, int round, int point, int row,
                                   int end) {
    const int rows = arguments.batch * Layer::tiles, quad = threadIdx.x % 32 / 4;
    const auto address = [&](int own) {
      return arguments.inputs[0] + Stored::template offset<kPoints, Layer::slabs>(min(own, rows - 1), point, 0) +
             threadIdx.x % 4 * 4 * Stored::kBytes;
    };
    const char* from[] = {address(row + quad), address(row + quad + 8)};
    Loaded loaded;
    fetch(loaded, from);
    shared.copy.wait(round);

#pragma unroll 1
    for (; row < end; row += 64 * Tile::teams) {
      const int next = row + 64 * Tile::teams < end ? row + 64 * Tile::teams : row;
      Sums sums = {}, stage_sums = {};
#pragma unroll 1
      for (int stage = 0; stage < kStages; ++stage) {
        u32 a[kSlices][A::kParts][4];
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) A::split(a[slice], loaded, slice);
        for (int half = 0; half < 2; ++half)
          from[half] = stage + 1 < kStages ? from[half] + kSlices * kSliceBytes : address(next + quad + 8 * half);
        fetch(loaded, from);
        const Product<Block::unit, Layer::math, Tile::columns, kChunks> product(shared.filters +
                                                                                stage * (kChunks / kStages) * 8);
        A::template multiply<0, Stored::kHalf>(product, Stored::kHalf ? sums : stage_sums, a);
        product.finish(Stored::kHalf ? sums : stage_sums);
        if constexpr (!Stored::kHalf) {  // with rounding, where the tensor cores would truncate
#pragma unroll
          for (int i = 0; i < Tile::columns / 2; ++i) sums[i] = A::add(sums[i], stage_sums[i]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (row + quad + 8 * half < rows) store(arguments.transformed, sums, point, row + quad, half);
    }
  }

  static __forceinline__ void fetch(Loaded& loaded, const char* const (&from)[2]) {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i)
      load<4 * Stored::kBytes>(loaded[i % 2] + i / 2 * Stored::kRegisters, from[i % 2] + i / 2 * kSliceBytes);
  }

  static __forceinline__ void store(char* products, const Sums& sums, int point, int row, int half) {
    const int t = threadIdx.x % 4, slab = blockIdx.y * Tile::columns / 16 + t / 2;
    char* to = products + Stored::template offset<kPoints, Layer::product_slabs>(row + 8 * half, point, slab) +
               Stored::product_place(t % 2 * 8) * Stored::kBytes;
#pragma unroll
    for (int group = 0; group < Tile::columns / 32; ++group, to += 2 * kSliceBytes) {
      EightChannels v;
      for (int i = 0; i < 8; ++i) v[i] = __uint_as_float(sum_at(sums, group, half, i));
      if (Layer::product_slabs * 16 % Tile::columns != 0 && slab + 2 * group >= Layer::product_slabs) continue;
      if constexpr (Stored::kHalf)
        *reinterpret_cast<uint4*>(to) = as_halves(v);
      else
        for (int i = 0; i < 8; i += 4)
          *reinterpret_cast<float4*>(to + 4 * Stored::product_place(i)) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
    }
  }
};
