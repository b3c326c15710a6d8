// A strided first layer in half precision.
//
// Mapping: a block owns Tile::columns channels, and takes bands of Tile::lines output lines. Its teams share a band's
// pixels in tiles of 64.
// Bound: memory for small filters, and for large ones the loads from shared memory, one for each fragment register.
//
// Its filters read each pixel many times, so a block first stages a band of the planar image in shared memory: as
// halves, with its padding, and with the planes' lines interleaved. With an even stride, that band is itself an image
// whose pixels are pairs of halves, and the layer is an unpadded convolution on it, which `Staged` describes.
#pragma once

#include "epilogue/epilogue.cuh"
#include "ptx/copy.cuh"

BNNRT_CONCEPT(StagedLayer, Its::margin, Its::origin, Its::stage_slices, Its::bands) and GatheredLayer<Its>;
BNNRT_CONCEPT(StemTile, Its::columns, Its::teams, Its::lines, Its::blocks_per_sm);

template <BlockShape Block, ProductLayer Layer, StagedLayer Staged, StemTile Tile>
class StemBand {
  using A = Operand<Staged>;
  static constexpr Port kImage = Layer::input;
  static constexpr int kQuads = Staged::input.width / 2, kCount = Staged::input.height * kQuads;  // of four pixels
  static_assert(!kImage.channels_last && kImage.width % 4 == 0 && Staged::margin % 4 == 0);

 public:
  using Sums = u32[Tile::columns / 2];
  struct Shared {
    uint4 filters[Tile::columns * A::kChunks];
    alignas(16) float table[most(1, kTableRows<Layer>)][Tile::columns];
    uint2 band[kCount];
    BlockCopy copy;
  };
  static_assert(sizeof(Shared) <= Block::shared_bytes);

  // Calls body(shared, image, top) for each of this block's bands. The first output line of a band is `top`, which is
  // Pitch * band - Lead.
  template <int Pitch, int Lead, class Body>
  static __forceinline__ void for_each(const Arguments<1>& arguments, Body body) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    release_next_kernel();
    shared.copy.start(shared.filters, arguments.filters + blockIdx.y * sizeof shared.filters, sizeof shared.filters);
    copy_table<Layer>(shared.table, arguments.table + blockIdx.y * Tile::columns);
    await_previous_kernel();
#pragma unroll 1
    for (u32 item = blockIdx.x; item < arguments.batch * Staged::bands; item += gridDim.x) {
      const int image = item / Staged::bands, top = item % Staged::bands * Pitch - Lead;
      stage(shared, arguments.inputs[0] + image * kImage.bytes(), Layer::window.y.input(top, 0));
      if constexpr (Tile::blocks_per_sm == 1)  // else another block has work meanwhile
        if (const u32 next = item + gridDim.x; next < arguments.batch * Staged::bands)
          request(arguments.inputs[0] + next / Staged::bands * kImage.bytes(),
                  Layer::window.y.input(next % Staged::bands * Pitch - Lead, 0));
      __syncthreads();
      shared.copy.wait();
      body(shared, image, top);
      __syncthreads();
    }
  }

  // For two pixels whose lines count from the band's top.
  static __forceinline__ void multiply(Sums& sums, const Shared& shared, const Site (&sites)[2]) {
    const Gather<Staged> gather(sites);
    const Product<Block::unit, Math::kHalf, Tile::columns, A::kChunks> product(shared.filters);
    const u32 origin = shared_address(shared.band) + 2 * Staged::origin;
    unrolled<ceil_div(A::kSlices, Staged::stage_slices)>([&](auto stage) BNNRT_INLINE {
      constexpr int kFirst = stage * Staged::stage_slices, kSlices = least(Staged::stage_slices, A::kSlices - kFirst);
      u32 loaded[2][2 * kSlices], a[kSlices][1][4];
      int unused[2];
      gather.template fetch<2 * kFirst, 2 * kSlices, true>(loaded, {origin, origin});
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) A::split(a[slice], loaded, slice, unused);
      A::template multiply<kFirst, (stage > 0)>(product, sums, a);
      product.finish(sums);
    });
  }

 private:
  // Asks the L2 cache for a band, which then arrives during the products of the one before it.
  static __forceinline__ void request(const char* image, int first_line) {
    const int begin = kImage.offset(max(first_line, 0), 0, 0);
    const int end = kImage.offset(min(first_line + Staged::input.height / kImage.channels, kImage.height), 0, 0);
    for (int at = begin + 128 * threadIdx.x; at < end; at += 128 * 128 * Tile::teams)
      for (int plane = 0; plane < kImage.channels; ++plane) prefetch_to_l2(image + kImage.offset(0, 0, plane) + at);
  }

  static __forceinline__ void stage(Shared& shared, const char* image, int first_line) {
    constexpr int kThreads = 128 * Tile::teams, kTurns = ceil_div(kCount, kThreads),
                  kInFlight = ceil_div(kTurns, ceil_div(kTurns, 16));
#pragma unroll 1
    for (u32 first = threadIdx.x; first < kCount; first += kInFlight * kThreads) {
      u32 words[kInFlight][kImage.element_bytes()];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const u32 quad = first + i * kThreads, line = quad / kQuads;
        const int y = first_line + line / kImage.channels, x = quad % kQuads * 4 - Staged::margin;
        load_if<4 * kImage.element_bytes()>(words[i], image + kImage.offset(y, x, line % kImage.channels),
                                            quad < kCount && kImage.contains(y, x), 1);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const auto pair = [&](int at) {
          if constexpr (kImage.half())
            return words[i][at];
          else
            return to_halves(__uint_as_float(words[i][2 * at]), __uint_as_float(words[i][2 * at + 1]));
        };
        if (first + i * kThreads < kCount) shared.band[first + i * kThreads] = {pair(0), pair(1)};
      }
    }
  }
};

// A band is Tile::lines lines of the result.
template <BlockShape Block, ProductLayer Layer, StagedLayer Staged, StemTile Tile>
struct StemConv {
  using Band = StemBand<Block, Layer, Staged, Tile>;
  static constexpr int kWidth = Layer::window_rows ? Layer::width / 2 * 2 : Layer::width,
                       kHeight = Rows<Layer>::kPerImage / kWidth;

  static __forceinline__ void run(const Arguments<1>& arguments) {
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    Band::template for_each<Tile::lines, 0>(arguments, [&](const auto& shared, int image, int top) BNNRT_INLINE {
      const int rows = min(Tile::lines, kHeight - top) * kWidth;
#pragma unroll 1
      for (int tile = warp / 4 * 64; tile < rows; tile += 64 * Tile::teams) {
        Site within[2], sites[2];
        bool live[2];
        for (int half = 0; half < 2; ++half) {
          const Site site = Rows<Layer>::site(tile + warp % 4 * 16, half);
          live[half] = site.image == 0 && site.y * kWidth < rows;
          within[half] = live[half] ? site : Site{};
          sites[half] = {image, top + within[half].y, within[half].x};
        }
        typename Band::Sums sums = {};
        Band::multiply(sums, shared, within);
        Epilogue<Layer, Tile::columns, Tile::columns> epilogue(arguments, shared.table[0], blockIdx.y * Tile::columns,
                                                               sites);
        epilogue.prefetch(sites);
        epilogue.finish(sums, {}, sites, live);
      }
    });
  }
};
