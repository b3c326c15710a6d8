// What the Winograd kernels share. Along each axis, a tile's results are Aᵀ((G g) · (Bᵀ d)); the matrices come from
// plugins/specialiser/problems/cook_toom.py, and G has been applied at compile time. Each point of a transformed tile
// is then an ordinary matrix product over the channels, which go in slabs of 16: one slice.
//
// Every row of Bᵀ has absolute values that sum to 1, and so does every transformed filter. No value in the domain can
// therefore be larger than the largest input, and half precision cannot overflow there.
#pragma once

#include "epilogue/steps.cuh"
#include "mainloop/operand.cuh"

struct Matrix {
  float at[8][8];
};

// F(outputs, 3) has two more points than outputs. An axis that stays direct has one of each, and three taps.
struct Axis {
  int outputs, points, taps;
  Matrix forward, backward;  // Bᵀ and Aᵀ
};

BNNRT_CONCEPT(WinogradLayer, Its::input, Its::window, Its::y, Its::x, Its::math, Its::filter_columns) and
    EpilogueLayer<Its>;

// to = y from xᵀ. The operations are explicit, so that every kernel rounds alike.
template <int Height, int Width, int Rows, int Columns>
__forceinline__ void transform(float (&to)[Rows][Columns], const float (&from)[Height][Width], const Matrix& y,
                               const Matrix& x) {
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    float line[Width];
#pragma unroll
    for (int j = 0; j < Width; ++j) {
      line[j] = -0.f;  // to which adding is free
#pragma unroll
      for (int i = 0; i < Height; ++i)
        if (y.at[row][i] != 0) line[j] = fmaf(y.at[row][i], from[i][j], line[j]);
    }
#pragma unroll
    for (int column = 0; column < Columns; ++column) {
      to[row][column] = -0.f;
#pragma unroll
      for (int j = 0; j < Width; ++j)
        if (x.at[column][j] != 0) to[row][column] = fmaf(x.at[column][j], line[j], to[row][column]);
    }
  }
}

// Transformed values: how they are stored, and the constants by which `Fragments` reads them.
template <Math kMath>
struct Domain {
  static constexpr Math math = kMath;
  static constexpr bool kHalf = kMath == Math::kHalf;
  static constexpr Port input{kHalf ? Encoding::kFloat16 : Encoding::kFloat32};
  static constexpr int filter_parts = kHalf ? 1 : 3, vector = 4;
  static constexpr int kBytes = input.element_bytes(), kSlabBytes = 16 * kBytes;
  static constexpr int kRegisters = kBytes;  // for a lane's four values of a slice

  // In global memory: [8 tiles][point][slab][tile][16 channels]. A warp's accesses are whole lines, and a thread's
  // offsets from point to point are constants.
  template <int Points, int Slabs>
  static constexpr i64 offset(u32 tile, int point, int slab) {
    return i64(tile / 8) * (Points * Slabs * 8 * kSlabBytes) + ((point * Slabs + slab) * 8 + tile % 8) * kSlabBytes;
  }

  // Where a channel lies in a slab of products. In float32, two lanes' stores of four channels then fill a sector.
  static constexpr int product_place(int channel) {
    return kHalf ? channel : channel % 4 + channel / 8 * 4 + channel % 8 / 4 * 8;
  }

  static void write_pair(char* to, float first, float second) {
    if constexpr (kHalf)
      *reinterpret_cast<u32*>(to) = to_halves(first, second);
    else
      *reinterpret_cast<float2*>(to) = {first, second};
  }
};

// Two neighbouring channels, as they were loaded.
template <bool Half>
struct Pair {
  u32 words[Half ? 1 : 2];

  float operator[](int i) const { return Half ? from_half(words[0] >> 16 * i) : __uint_as_float(words[Half ? 0 : i]); }
};
