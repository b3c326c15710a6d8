// A stem's input as the right operand of wgmma: a ring of its latest lines in shared memory, as halves.
//
// A row of the ring is one plane of one line, and holds a chunk of K for each output column: the eight pixels that
// its window covers there. So a slice is two rows, and the order of K is that of stem_conv.cuh. A thread makes the
// chunks of two neighbouring columns, from ten pixels. Lane t of a quad sums the columns 2t and 2t + 1 of every eight,
// which are dealt so that it has a quarter of the line in one piece.
#pragma once

#include "mainloop/pixels.cuh"
#include "mainloop/split_halves.cuh"
#include "ptx/copy.cuh"

// A lane has Tile::pairs pairs of columns, and eight columns take Tile::pitch chunks. With nine, neighbouring threads
// can load neighbouring pixels and still store to different banks.
template <class Layer, class Tile>
struct StemRing {
  static constexpr int kPlanes = Layer::input.channels, kRows = (Layer::window.y.size + 2) * kPlanes;
  static constexpr int kRowChunks = Tile::pitch * Tile::pairs, kUsed = Layer::window.y.size * kPlanes;
  static constexpr int kSlices = ceil_div(kUsed, 2);
  static constexpr int kLead = Layer::window.y.size % 2;  // lines before the first window, so that it ends a pair

  static u32 wrapped(u32 row) { return row < kRows ? row : row - kRows; }

  // The descriptor of a slice of the window whose first row is `top`. `zeros` is a row of them, after the ring.
  __forceinline__ u64 slice(u32 top, int index, int part, const void* zeros) const {
    const u32 first = shared_address(rows[part]) % (1 << 18) / 16 + wrapped(top + 2 * index) * kRowChunks;
    const u32 second = 2 * index + 1 < kUsed ? kRowChunks : shared_address(zeros) % (1 << 18) / 16 - first;
    return u64(Tile::pitch) << 32 | (first + (second << 16));
  }

  uint4 rows[Tile::parts][kRows + 1]
            [kRowChunks];  // the first is repeated after the last, so that no slice wraps around
};

// A team that fills a ring, two lines at a time.
template <class Layer, class Tile>
class StemLines {
  using Ring = StemRing<Layer, Tile>;
  static constexpr Port kImage = Layer::input;
  static constexpr int kPlanes = kImage.channels;
  static constexpr int kQuadWords = kImage.element_bytes();  // of four pixels in one plane
  static constexpr int kAhead = 8;                           // lines between a request to the L2 cache and their load
  static constexpr bool kInterleaved = kImage.channels_last;
  static_assert(8 * Tile::pairs <= 128 && (!is_fixed(kImage.width) || is_multiple(kImage.width, 4)));

 public:
  // `y` and `x` are the first pixel of the first window.
  __forceinline__ StemLines(Ring& ring, const char* sample, int y, int x, float scale)
      : ring_(ring), sample_(sample), scale_(scale) {
    const int line = threadIdx.x % 128 / (4 * Tile::pairs), item = threadIdx.x % 128 % (4 * Tile::pairs);
    const int t = Tile::pitch % 2 ? item / Tile::pairs : item % 4,
              pair = Tile::pitch % 2 ? item % Tile::pairs : item / 4;
    y_ = y - Ring::kLead + line, row_ = line * kPlanes, chunk_ = Tile::pitch * pair + 2 * t, works_ = line < 2;
    x += 4 * (t * Tile::pairs + pair);
    for (int quad = 0; quad < 3; ++quad) across_ |= (works_ && u32(x + 4 * quad) < kImage.width) << quad;
    from_ = sample + kImage.offset(y_, x, 0);
  }

  __forceinline__ void fetch() {
    inside_ = u32(y_) < kImage.height ? across_ : 0;
#pragma unroll
    for (int i = 0; i < 3 * kPlanes; ++i) {
      const int quad = i % 3, plane = i / 3;
      const char* from = from_ + kImage.offset(0, 4 * quad, kInterleaved ? 4 * plane : plane);
      if (quad == 2 && kQuadWords > 1)
        load_if<most(4, 2 * kQuadWords)>(words_[quad][plane], from, inside_, 1 << quad);
      else
        load_if<4 * kQuadWords>(words_[quad][plane], from, inside_, 1 << quad);
    }
    const int pair_bytes = kImage.offset(2, 0, 0) / 16 * 16;
    if (Tile::strips == 1 && pair_bytes > 0 && threadIdx.x % 128 == 0 && y_ + kAhead >= 0 &&
        y_ + kAhead + 1 < kImage.height)
      for (int plane = 0; plane < (kInterleaved ? 1 : kPlanes); ++plane)
        prefetch_range(reinterpret_cast<const void*>(u64(sample_ + kImage.offset(y_ + kAhead, 0, plane)) / 16 * 16),
                       pair_bytes);
    y_ += 2, from_ += kImage.offset(2, 0, 0);
  }

  // What was last fetched.
  __forceinline__ void store() {
    if (works_) unrolled<kPlanes>([&](auto plane) BNNRT_INLINE { store<plane>(); });
    publish_to_engines();
    row_ = Ring::wrapped(row_ + 2 * kPlanes);
  }

 private:
  template <int Plane>
  __forceinline__ void store() {
    u32 pairs[5][Tile::parts];
#pragma unroll
    for (int i = 0; i < 5; ++i) {
      const auto& quad = words_[i / 2];
      if constexpr (kImage.uint8()) {
        const int low = kInterleaved ? i % 2 * 2 * kPlanes + Plane : 4 * Plane + i % 2 * 2;
        const int high = low + (kInterleaved ? kPlanes : 1);
        pairs[i][0] = centred_halves(quad[low / 4][0], low % 4, quad[high / 4][0], high % 4,
                                     addend<Layer>(Plane, spread_bit(inside_, i / 2)) * 0x10001);
      } else if constexpr (kImage.half()) {
        pairs[i][0] = quad[Plane][i % 2];
      } else {
        split_into_halves(pairs[i], quad[Plane] + i % 2 * 2, scale_);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * Tile::parts; ++i) {
      const int part = i / 2, column = i % 2;
      const uint4 chunk{pairs[column][part], pairs[column + 1][part], pairs[column + 2][part], pairs[column + 3][part]};
      ring_.rows[part][row_ + Plane][chunk_ + column] = chunk;
      if (Plane == 0 && row_ == 0) ring_.rows[part][Ring::kRows][chunk_ + column] = chunk;
    }
  }

  Ring& ring_;
  const char* sample_;
  float scale_;
  u32 chunk_, row_;
  bool works_;
  int y_;
  u32 across_ = 0, inside_;  // a flag for each quad of pixels
  const char* from_;
  u32 words_[3][kPlanes][kQuadWords];
};
