// Matrix products: a team of warps multiplies rows held in registers by filters held in shared memory.
//
// One slice covers 32 bytes of K, whether those are 256 bits or 16 halves. All the instructions lay their operands out
// alike, which is why one kernel serves them. With g = lane / 4 and t = lane % 4, a warp has 16 rows, and a lane holds
//   a[2 * chunk + half]          word t of the slice's 16-byte chunk, in row g + 8 * half
//   d[4 * block + 2 * half + e]  column 8 * block + 2 * t + e of that row.
// Filters lie as [block of 8 columns][chunk][column][16 bytes].
#pragma once

#include "ptx/mma_sync.cuh"
#include "ptx/wgmma.cuh"

// Each warp reads the filters for itself.
template <Unit kUnit, Math kMath, int Columns, int Chunks>
class WarpProduct {
 public:
  explicit WarpProduct(const void* filters)
      : row_(shared_address(filters) + threadIdx.x % 32 / 16 * Chunks * 128 + threadIdx.x % 16 * 16) {}

  void begin() const {}
  void commit() const {}
  template <int Pending>
  void wait() const {}
  void finish(u32 (&)[Columns / 2]) const {}

  template <bool Accumulate>
  __forceinline__ void multiply(u32 (&d)[Columns / 2], const u32 (&a)[4], int slice) const {
#pragma unroll
    for (int block = 0; block < Columns / 8; block += 2) {
      u32 b[4];
      fetch(b, slice, block), multiply_two<Accumulate>(d + 4 * block, a, b);
    }
  }

 protected:
  // Two blocks of columns.
  void fetch(u32 (&b)[4], int slice, int block) const { load_matrices(b, row_ + (block * Chunks + 2 * slice) * 128); }

  template <bool Accumulate>
  static __forceinline__ void multiply_two(u32* d, const u32 (&a)[4], const u32 (&b)[4]) {
    if constexpr (!Accumulate)
      for (int i = 0; i < 8; ++i) d[i] = 0;
    mma_sync<kUnit, kMath>(d, a, b[0], b[1]);
    mma_sync<kUnit, kMath>(d + 4, a, b[2], b[3]);
  }

 private:
  u32 row_;
};

// A warp with registers to spare reads them once, for all its products.
template <Unit kUnit, Math kMath, int Columns, int Chunks>
class HeldProduct : public WarpProduct<kUnit, kMath, Columns, Chunks> {
 public:
  __forceinline__ explicit HeldProduct(const void* filters) : WarpProduct<kUnit, kMath, Columns, Chunks>(filters) {
#pragma unroll
    for (int i = 0; i < Chunks / 2 * Columns / 16; ++i)
      this->fetch(held_[i / (Columns / 16)][i % (Columns / 16)], i / (Columns / 16), i % (Columns / 16) * 2);
  }

  template <bool Accumulate>
  __forceinline__ void multiply(u32 (&d)[Columns / 2], const u32 (&a)[4], int slice) const {
#pragma unroll
    for (int block = 0; block < Columns / 8; block += 2)
      this->template multiply_two<Accumulate>(d + 4 * block, a, held_[slice][block / 2]);
  }

 private:
  u32 held_[Chunks / 2][Columns / 16][4];
};

// sm_90a: four warps share one asynchronous instruction, which reads the filters once for all of them.
template <Math kMath, int Columns, int Chunks>
class WarpgroupProduct : public Wgmma<kMath, Columns> {
 public:
  explicit WarpgroupProduct(const void* filters) : low_(shared_address(filters) % (1 << 18) / 16 | 8 << 16) {}

  template <bool Accumulate>
  __forceinline__ void multiply(u32 (&d)[Columns / 2], const u32 (&a)[4], int slice) const {
    this->template issue<Accumulate>(d, a, u64(8 * Chunks) << 32 | (low_ + 16 * slice));
  }

 private:
  u32 low_;
};

template <Unit kUnit, Math kMath, int Columns, int Chunks>
using Product = Choose<kUnit == Unit::kWarpgroup, WarpgroupProduct<kMath, Columns, Chunks>,
                       WarpProduct<kUnit, kMath, Columns, Chunks>>;
