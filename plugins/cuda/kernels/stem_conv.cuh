// A strided first layer in half precision, or in `exact` as two halves for each float32.
//
// Mapping: a block owns Tile::columns channels, and takes bands of Tile::lines output lines. Its teams share a band's
// pixels in tiles of 64.
// Bound: memory for small filters, and for large ones the loads from shared memory, one for each fragment register.
//
// Its filters read each pixel many times, so a block first stages a band of the planar image in shared memory: as
// halves, with its padding, and with the planes' lines interleaved. With an even stride, that band is itself an image
// whose pixels are pairs of halves, and the layer is an unpadded convolution on it, which `Staged` describes.
// An image that is too wide for that, or whose width varies, goes in Staged::strips side by side.
#pragma once

#include "epilogue/epilogue.cuh"
#include "mainloop/stem_band.cuh"
#include "ptx/copy.cuh"

BNNRT_CONCEPT(StagedLayer, Its::margin, Its::origin, Its::stage_slices, Its::bands, Its::rising, Its::strips,
              Its::strip, Its::lead, Its::raster) and
    GatheredLayer<Its>;
BNNRT_CONCEPT(StemTile, Its::columns, Its::teams, Its::lines, Its::blocks_per_sm, Its::holds_filters);

template <BlockShape Block, ProductLayer Layer, StagedLayer Staged, StemTile Tile>
class StemBand {
  static constexpr Port kImage = Layer::input;
  using A = Operand<Staged, kImage.uint8()>;
  static constexpr int kParts = A::kParts;
  using Stager = BandStager<Layer, Staged, Block::threads, kParts>;

 public:
  using Sums = u32[Tile::columns / 2];
  struct Shared {
    uint4 filters[Tile::columns * A::kChunks];
    alignas(16) float table[most(1, kTableRows<Layer>)][Tile::columns];
    typename Stager::Band band;
    BlockCopy copy;
  };
  static_assert(sizeof(Shared) <= Block::shared_bytes);

  // Calls body(band, corner) for each of this block's bands. `corner` is its first output pixel: down the image those
  // are Pitch apart from -Lead on, and across it Staged::strip apart from -Staged::lead on.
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
      const int image = item / Staged::bands, top = item % Staged::bands / Staged::strips * Pitch - Lead;
      const int left = item % Staged::strips * Staged::strip - Staged::lead;
      const SampleScale scale = kParts > 1 ? SampleScale(arguments.transformed, image) : SampleScale();
      const char* sample = arguments.inputs[0] + image * kImage.bytes();
      Stager(sample, Layer::window.y.input(top, 0), left * Layer::window.x.stride).stage(shared.band, scale.of_pixels);
      if constexpr (Tile::blocks_per_sm == 1 && same(Staged::strips, 1))  // else another block has work meanwhile
        if (const u32 next = item + gridDim.x; next < arguments.batch * Staged::bands)
          request(arguments.inputs[0] + next / Staged::bands * kImage.bytes(),
                  Layer::window.y.input(next % Staged::bands * Pitch - Lead, 0));
      __syncthreads();
      shared.copy.wait();
      body(StemBand(shared, scale.of_sums), Site{image, top, left});
      __syncthreads();
    }
  }

  const float* table() const { return shared_.table[0]; }
  float unscaled(float sum) const { return kParts > 1 ? sum * unit_ : sum; }

  // For two pixels that count from the band's corner. The sums are still to be unscaled.
  __forceinline__ void multiply(Sums& sums, const Site (&sites)[2]) const {
    const Gather<Staged> gather(sites);
    unrolled<ceil_div(A::kSlices, Staged::stage_slices)>([&](auto stage) BNNRT_INLINE {
      constexpr int kFirst = stage * Staged::stage_slices;
      u32 a[least(Staged::stage_slices, A::kSlices - kFirst)][kParts][4];
      fetch<kFirst, 0>(a, gather, 0);
      A::template multiply<kFirst, (stage > 0)>(product_, sums, a);
      product_.finish(sums);
    });
  }

  // Two columns of pixels, line by line from the band's top. A window shares most of its lines with the one above, so
  // where K is one stage, those stay in registers.
  class Walk {
    static constexpr int kLoadsOn = Staged::window.y.stride * Staged::run / 4;  // from a line to the next
    static constexpr bool kSlides = Staged::stage_slices == A::kSlices && Staged::run % 4 == 0 && kLoadsOn % 2 == 0;
    static constexpr int kKept = kSlides ? most(0, (Gather<Staged>::kLoads - kLoadsOn) / 2) : 0;

   public:
    __forceinline__ Walk(const StemBand& band, int left, int right)
        : band_(band), sites_{{0, 0, left}, {0, 0, right}}, gather_(sites_) {
      if constexpr (kSlides) band.fetch<0, 0>(a_, gather_, 0);
    }

    __forceinline__ void multiply(Sums& sums) {
      if constexpr (kSlides) {
        if (line_ > 0) {
          for (int i = 0; i < 4 * kKept; ++i) a_[i / 4][0][i % 4] = a_[i / 4 + kLoadsOn / 2][0][i % 4];
          band_.fetch<0, kKept>(a_, gather_, line_);
        }
        A::template multiply<0, false>(band_.product_, sums, a_);
        band_.product_.finish(sums);
      } else {
        band_.multiply(sums, {{0, line_, sites_[0].x}, {0, line_, sites_[1].x}});
      }
      ++line_;
    }

   private:
    const StemBand& band_;
    Site sites_[2];
    Gather<Staged> gather_;
    int line_ = 0;
    u32 a_[A::kSlices][kParts][4];
  };

 private:
  StemBand(const Shared& shared, float unit) : shared_(shared), product_(shared.filters), unit_(unit) {}

  // Fills a[Kept] onwards, where a[0] is slice First, for the gather's pixels so many lines further down.
  template <int First, int Kept, int Count>
  __forceinline__ void fetch(u32 (&a)[Count][kParts][4], const Gather<Staged>& gather, int lines) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      constexpr int kLineBytes = Staged::input.offset(Staged::window.y.stride, 0, 0);
      const u32 origin = shared_address(shared_.band[part]) + 2 * Staged::origin + lines * kLineBytes;
      u32 loaded[2][2 * (Count - Kept)];
      gather.template fetch<2 * (First + Kept), 2 * (Count - Kept), true>(loaded, {origin, origin});
      for (int i = 0; i < 4 * (Count - Kept); ++i) a[Kept + i / 4][part][i % 4] = loaded[i % 2][i / 2];
    }
  }

  // Asks the L2 cache for a band, which then arrives during the products of the one before it.
  static __forceinline__ void request(const char* image, int first_line) {
    const int begin = kImage.offset(max(first_line, 0), 0, 0);
    const int end = kImage.offset(min(first_line + Staged::input.height / kImage.channels, kImage.height), 0, 0);
    for (int at = begin + 128 * threadIdx.x; at < end; at += 128 * 128 * Tile::teams)
      for (int plane = 0; plane < (kImage.channels_last ? 1 : kImage.channels); ++plane)
        prefetch_to_l2(image + kImage.offset(0, 0, plane) + at);
  }

  const Shared& shared_;
  Choose<Tile::holds_filters, HeldProduct<Block::unit, Math::kHalf, Tile::columns, A::kChunks>,
         Product<Block::unit, Math::kHalf, Tile::columns, A::kChunks>>
      product_;
  float unit_;
};

// A band is Tile::lines lines of the result.
template <BlockShape Block, ProductLayer Layer, StagedLayer Staged, StemTile Tile>
struct StemConv {
  using Band = StemBand<Block, Layer, Staged, Tile>;
  struct Strip {
    static constexpr Raster raster = Staged::raster;
    static constexpr bool window_rows = Layer::window_rows;
  };

  static __forceinline__ void run(const Arguments<1>& arguments) {
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    const auto whole = [](int pixels) { return Layer::window_rows ? pixels / 2 * 2 : pixels; };
    Band::template for_each<Tile::lines, 0>(arguments, [&](const Band& band, Site corner) BNNRT_INLINE {
      const int lines = min(Tile::lines, whole(Layer::height) - corner.y), rows = lines * whole(Staged::strip);
#pragma unroll 1
      for (int tile = warp / 4 * 64; tile < rows; tile += 64 * Tile::teams) {
        Site within[2], sites[2];
        bool live[2];
        for (int half = 0; half < 2; ++half) {
          const Site site = Rows<Strip>::site(tile + warp % 4 * 16, half);
          live[half] =
              site.image == 0 && site.y < lines && (same(Staged::strips, 1) || corner.x + site.x < whole(Layer::width));
          within[half] = live[half] ? site : Site{0, 0, 0};
          sites[half] = {corner.image, corner.y + within[half].y, corner.x + within[half].x};
        }
        typename Band::Sums sums = {};
        band.multiply(sums, within);
        for (u32& sum : sums) sum = __float_as_uint(band.unscaled(__uint_as_float(sum)));
        Epilogue<Layer, Tile::columns, Tile::columns> epilogue(arguments, band.table(), blockIdx.y * Tile::columns,
                                                               sites);
        epilogue.prefetch(sites);
        epilogue.finish(sums, {}, sites, live);
      }
    });
  }
};
