// The 36 matrix products of F(4×4, 3×3), from the domain to the domain.
//
// As in resident_conv.cuh, a block keeps T::columns filters in shared memory and each of its teams takes 64 rows by
// itself. The blocks of a column share all points' rows evenly, so each changes its filters only once or twice; those
// of the other columns read the same rows at the same time, and meet in the L2 cache.
#pragma once

#include "mainloop/winograd.cuh"
#include "ptx/copy.cuh"

namespace bnnrt {

template <class L, class T>
class WinogradProducts {
  using D = Domain<L::math>;
  using A = Fragments<D>;
  static constexpr int kPoints = 36, kSteps = T::stage_steps, kStages = L::slabs / kSteps;
  static constexpr int kChunks = 2 * L::slabs * D::filter_parts, kStepBytes = 8 * D::kSlabBytes;
  static constexpr i64 kPointBytes = i64(L::filter_columns) * kChunks * 16;
  // With so few tiles the filters outweigh the rows, and the next ones are asked for early if the L2 cache has room.
  static constexpr int kFewTiles = kPoints * kPointBytes <= 32 << 20 ? 12 : 0;
  static_assert(L::slabs % kSteps == 0);

  using Loaded = u32[2][kSteps * D::kRegisters];
  using Sums = u32[T::columns / 2];

  struct Shared {
    uint4 filters[T::columns * kChunks];
    BlockCopy copy;
  };
  static_assert(sizeof(Shared) <= T::shared_bytes);

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    const int tiles = ceil_div(arguments.batch * L::tiles, 64);
    const int begin = i64(kPoints * tiles) * blockIdx.x / gridDim.x,
              end = i64(kPoints * tiles) * (blockIdx.x + 1) / gridDim.x;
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
  static __forceinline__ void walk(const Arguments<1>& arguments, const Shared& shared, int round, int point, int row,
                                   int end) {
    const int rows = arguments.batch * L::tiles, quad = threadIdx.x % 32 / 4;
    const auto address = [&](int own) {
      return arguments.inputs[0] + D::template offset<kPoints, L::slabs>(min(own, rows - 1), point, 0) +
             threadIdx.x % 4 * 4 * D::kBytes;
    };
    const char* from[] = {address(row + quad), address(row + quad + 8)};
    Loaded loaded;
    fetch(loaded, from);
    shared.copy.wait(round);

#pragma unroll 1
    for (; row < end; row += 64 * T::teams) {
      const int next = row + 64 * T::teams < end ? row + 64 * T::teams : row;
      Sums sums = {}, stage_sums = {};
#pragma unroll 1
      for (int stage = 0; stage < kStages; ++stage) {
        u32 a[kSteps][A::kParts][4];
        int unused[2];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) A::split(a[step], loaded, step, unused);
        for (int half = 0; half < 2; ++half)
          from[half] = stage + 1 < kStages ? from[half] + kSteps * kStepBytes : address(next + quad + 8 * half);
        fetch(loaded, from);
        const Product<T::unit, L::math, T::columns, kChunks> product(shared.filters + stage * (kChunks / kStages) * 8);
        A::template multiply<0, D::kHalf>(product, D::kHalf ? sums : stage_sums, a);
        product.finish(D::kHalf ? sums : stage_sums);
        if constexpr (!D::kHalf) {  // with rounding, where the tensor cores would truncate
#pragma unroll
          for (int i = 0; i < T::columns / 2; ++i) sums[i] = A::add(sums[i], stage_sums[i]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (row + quad + 8 * half < rows) store(arguments.transformed, sums, point, row + quad, half);
    }
  }

  static __forceinline__ void fetch(Loaded& loaded, const char* const (&from)[2]) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i)
      load<4 * D::kBytes>(loaded[i % 2] + i / 2 * D::kRegisters, from[i % 2] + i / 2 * kStepBytes);
  }

  static __forceinline__ void store(char* products, const Sums& sums, int point, int row, int half) {
    const int t = threadIdx.x % 4, slab = blockIdx.y * T::columns / 16 + t / 2;
    char* to = products + D::template offset<kPoints, L::product_slabs>(row + 8 * half, point, slab) +
               D::product_place(t % 2 * 8) * D::kBytes;
#pragma unroll
    for (int group = 0; group < T::columns / 32; ++group, to += 2 * kStepBytes) {
      Octet v;
      for (int i = 0; i < 8; ++i) v[i] = __uint_as_float(sum_at(sums, group, half, i));
      if (L::product_slabs * 16 % T::columns != 0 && slab + 2 * group >= L::product_slabs) continue;
      if constexpr (D::kHalf)
        write_halves(to, v);
      else
        for (int i = 0; i < 8; i += 4)
          *reinterpret_cast<float4*>(to + 4 * D::product_place(i)) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
    }
  }
};

}  // namespace bnnrt
