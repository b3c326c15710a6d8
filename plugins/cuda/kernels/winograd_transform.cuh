// The transforms of F(4×4, 3×3), around one image.
//
// Mapping: a block holds a patch of Tile::tiles_y by Tile::tiles_x tiles, Tile::slabs deep, in shared memory, with the
// two pixels more that the next layer's tiles reach. A thread takes two channels of a tile to transform, and eight
// channels of four pixels for the epilogue.
// Bound: memory.
//
// With Layer::ends, the image is the result of a layer whose products come in; with Layer::begins, it is the input of
// one whose transformed tiles go out. With both, a tower stays in the domain, and the image is stored only if something
// else reads it.
#pragma once

#include "mainloop/winograd.cuh"

BNNRT_CONCEPT(TransformLayer, Its::math, Its::axis, Its::ends, Its::begins, Its::image, Its::top, Its::left,
              Its::next_tiles_y, Its::next_tiles_x) and
    EpilogueLayer<Its>;
BNNRT_CONCEPT(PatchTile, Its::tiles_y, Its::tiles_x, Its::slabs, Its::threads, Its::blocks_per_sm);

template <BlockShape Block, TransformLayer Layer, PatchTile Tile>
class WinogradTransform {
  using Stored = Domain<Layer::math>;
  static constexpr Port kImage = Layer::image;
  static constexpr int kSlabs = ceil_div(kImage.channels, 16), kProductSlabs = 2 * kImage.words();

  // The patches along one axis.
  struct Span {
    int length, before, next_tiles, own_tiles;  // the next layer's padding and tiles; the tiles of one patch

    constexpr int tiles() const { return ceil_div(length, 4); }
    constexpr int patches() const { return ceil_div(most(Layer::ends ? tiles() : 0, next_tiles), own_tiles); }
    constexpr int held() const { return 4 * own_tiles + 2 * Layer::begins; }
    constexpr int origin(int patch) const { return 4 * own_tiles * patch - before; }
    constexpr bool owns(int place) const { return u32(place - before) < 4 * own_tiles; }
    // The ending layer's tiles that the held pixels touch.
    constexpr int first_source(int patch) const { return most(0, own_tiles * patch - (before > 0)); }
    constexpr int sources() const { return least(tiles(), (before > 0) + ceil_div(held() - before, 4)); }
  };
  static constexpr Span kY{kImage.height, Layer::top, Layer::next_tiles_y, Tile::tiles_y},
      kX{kImage.width, Layer::left, Layer::next_tiles_x, Tile::tiles_x};
  static constexpr int kGroups = ceil_div(Layer::ends ? kProductSlabs : kSlabs, Tile::slabs);
  static_assert(!Layer::ends || (Layer::top <= 2 && Layer::left <= 2), "a patch holds all the pixels that it owns");
  static_assert(Tile::threads % (8 * Tile::slabs) == 0);

  // Four floats of padding put neighbouring tiles in different banks.
  using Patch = float[Tile::slabs][4 * Tile::tiles_y + 2 * Layer::begins][4 * Tile::tiles_x + 2 * Layer::begins][20];
  static_assert(sizeof(Patch) <= Block::shared_bytes);

  struct Place {
    int image, y, x, first_slab;  // y and x count patches
  };

 public:
  static __forceinline__ void run(const Arguments<1>& arguments) {
    extern __shared__ __align__(128) char memory[];
    Patch& patch = *reinterpret_cast<Patch*>(memory);
    constexpr u32 kHigh = kY.patches(), kWide = kX.patches();
    const u32 index = blockIdx.x / kGroups;
    const Place place{int(index / kWide / kHigh), int(index / kWide % kHigh), int(index % kWide),
                      int(blockIdx.x % kGroups * Tile::slabs)};
    release_next_kernel();
    await_previous_kernel();
    if constexpr (Layer::ends) {
      leave_domain(arguments.inputs[0], patch, place);
      __syncthreads();
    }
    complete(arguments, patch, place);
    if constexpr (Layer::begins) {
      __syncthreads();
      enter_domain(arguments.transformed, patch, place);
    }
  }

 private:
  static __forceinline__ void leave_domain(const char* products, Patch& patch, Place place) {
    constexpr Axis kAxis = Layer::axis;
    constexpr Span y = kY, x = kX;
#pragma unroll 1
    for (u32 item = threadIdx.x / 8; item < Tile::slabs * y.sources() * x.sources(); item += Tile::threads / 8) {
      const int slab = item / x.sources() / y.sources(), channel = threadIdx.x % 8 * 2;
      const int down = y.first_source(place.y) + item / x.sources() % y.sources(),
                across = x.first_source(place.x) + item % x.sources();
      if (down >= y.tiles() || across >= x.tiles() || place.first_slab + slab >= kProductSlabs) continue;
      const u32 tile = (place.image * y.tiles() + down) * x.tiles() + across;
      const char* from = products + Stored::template offset<36, kProductSlabs>(tile, 0, place.first_slab + slab) +
                         Stored::product_place(channel) * Stored::kBytes;
      Pair<Stored::kHalf> pairs[36];
#pragma unroll
      for (int i = 0; i < 36; ++i)
        load<2 * Stored::kBytes>(pairs[i].words, from + Stored::template offset<36, kProductSlabs>(0, i, 0));
      float v[2][4][4];
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        float m[6][6];
#pragma unroll
        for (int i = 0; i < 36; ++i) m[i / 6][i % 6] = pairs[i][c];
        transform(v[c], m, kAxis.backward, kAxis.backward);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int line = 4 * down - y.origin(place.y) + i / 4, column = 4 * across - x.origin(place.x) + i % 4;
        if (u32(line) < y.held() && u32(column) < x.held())
          *reinterpret_cast<float2*>(&patch[slab][line][column][channel]) = {v[0][i / 4][i % 4], v[1][i / 4][i % 4]};
      }
    }
  }

  // Leaves in the patch just what the next layer would read from the stored image, with zeros around it.
  static __forceinline__ void complete(const Arguments<1>& arguments, Patch& patch, Place place) {
    constexpr Span y = kY, x = kX;
    constexpr int kAcross = 2 * Tile::slabs, kPitch = Tile::threads / kAcross, kPixels = y.held() * x.held();
    const int own = kImage.channels_last ? threadIdx.x % kAcross : threadIdx.x / kPitch,
              eight = 2 * place.first_slab + own;
#pragma unroll 1
    for (u32 first = kImage.channels_last ? threadIdx.x / kAcross : threadIdx.x % kPitch; first < kPixels;
         first += 4 * kPitch) {
      Site sites[4];
      bool inside[4], live[4];
      float* cells[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 pixel = first + i * kPitch < kPixels ? first + i * kPitch : first;
        const int line = pixel / x.held(), column = pixel % x.held();
        const Site site{place.image, y.origin(place.y) + line, x.origin(place.x) + column};
        inside[i] = kImage.contains(site.y, site.x);
        live[i] = inside[i] && y.owns(line) && x.owns(column) && first + i * kPitch < kPixels;
        sites[i] = inside[i] ? site : Site{place.image, 0, 0};
        cells[i] = &patch[own / 2][line][column][own % 2 * 8];
      }
      EightChannels v[4] = {};
      if constexpr (!Layer::ends) {
        read_pooled<Source{kImage, 0, kImage.channels}>(v, arguments.inputs[0], sites, 8 * eight);
      } else if (eight < kEights<Layer>) {
        for (int i = 0; i < 4; ++i) read_eight(v[i], cells[i]);
        finish_eight<Layer>(arguments, v, sites, live, eight);
      }
      if constexpr (Layer::begins) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
#pragma unroll
          for (int c = 0; c < 8; ++c) {
            const bool real = inside[i] && (kImage.channels % 16 == 0 || 8 * eight + c < kImage.channels);
            v[i][c] = !real ? 0 : Layer::ends && kImage.half() ? rounded_to_half(v[i][c]) : v[i][c];
          }
          write_eight(cells[i], v[i]);
        }
      }
    }
  }

  static __forceinline__ void enter_domain(char* transformed, const Patch& patch, Place place) {
    constexpr Axis kAxis = Layer::axis;
#pragma unroll 1
    for (u32 item = threadIdx.x / 8; item < Tile::slabs * Tile::tiles_y * Tile::tiles_x; item += Tile::threads / 8) {
      const int slab = item / Tile::tiles_x / Tile::tiles_y, line = item / Tile::tiles_x % Tile::tiles_y,
                column = item % Tile::tiles_x;
      const int down = place.y * Tile::tiles_y + line, across = place.x * Tile::tiles_x + column,
                channel = threadIdx.x % 8 * 2;
      if (down >= Layer::next_tiles_y || across >= Layer::next_tiles_x || place.first_slab + slab >= kSlabs) continue;
      float d[2][6][6], v[2][6][6];
#pragma unroll
      for (int i = 0; i < 36; ++i) {
        const float2 pair =
            *reinterpret_cast<const float2*>(&patch[slab][4 * line + i / 6][4 * column + i % 6][channel]);
        d[0][i / 6][i % 6] = pair.x, d[1][i / 6][i % 6] = pair.y;
      }
#pragma unroll
      for (int c = 0; c < 2; ++c) transform(v[c], d[c], kAxis.forward, kAxis.forward);
      const u32 tile = (place.image * Layer::next_tiles_y + down) * Layer::next_tiles_x + across;
      char* to = transformed + Stored::template offset<36, kSlabs>(tile, 0, place.first_slab + slab) +
                 channel * Stored::kBytes;
#pragma unroll
      for (int i = 0; i < 36; ++i)
        Stored::write_pair(to + Stored::template offset<36, kSlabs>(0, i, 0), v[0][i / 6][i % 6], v[1][i / 6][i % 6]);
    }
  }
};
