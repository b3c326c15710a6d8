// The rows of a rolling block, and the rings in shared memory that hold its tensors' latest rows.
//
// The batch is one list of rows. Each image has Tile::margin_y lines of margin above it, and each line Tile::margin_x
// pixels before it. The margins' bits are zero, and are the padding of the pixels on either side. So a tap is a
// constant number of rows away from its pixel, wherever that is.
#pragma once

#include "epilogue/channels.cuh"

BNNRT_CONCEPT(RollingTile, Its::crews, Its::teams, Its::band, Its::height, Its::width, Its::margin_y, Its::margin_x,
              Its::lag, Its::lead, Its::crew_bytes);

// Row u is at u % rows. The first `guard` rows are repeated after the last, so that no window wraps around.
struct Ring {
  int offset = 0, rows = 0, guard = 0;

  constexpr bool present() const { return rows > 0; }
};

template <RollingTile Tile>
struct PaddedRows {
  static constexpr int kPitch = Tile::margin_x + Tile::width, kPeriod = (Tile::margin_y + Tile::height) * kPitch;

  // In a margin, y or x is negative. So is the image, before the first.
  static Site site_of(int row) {
    constexpr int kImagesBefore = ceil_div(2 * Tile::lag + Tile::lead, kPeriod);
    const u32 line = u32(row + kImagesBefore * kPeriod) / kPitch, image = line / (kPeriod / kPitch);
    return {int(image) - kImagesBefore, int(line - image * (kPeriod / kPitch)) - Tile::margin_y,
            int(row + kImagesBefore * kPeriod - line * kPitch) - Tile::margin_x};
  }

  static int row_of(Site site) {
    return site.image * kPeriod + (site.y + Tile::margin_y) * kPitch + site.x + Tile::margin_x;
  }

  // How many 2x2 windows end before a row.
  static int windows_before(int row) {
    const auto [image, y, x] = site_of(row);
    return (image * (Tile::height / 2) + max(y, 0) / 2) * (Tile::width / 2) + (y > 0 && y % 2 ? max(x, 0) / 2 : 0);
  }
};

// One crew's share of the rows. It stores those in [begin, end), for which its earlier layers compute some more.
template <RollingTile Tile>
class Segment {
  static constexpr int kPitch = PaddedRows<Tile>::kPitch, kPeriod = PaddedRows<Tile>::kPeriod;

 public:
  // Whole images need no rows but their own, so they are taken unless that is more uneven than the halos are long.
  Segment(int batch, int index, int count) {
    const int even = ceil_div(batch * kPeriod, count), whole = ceil_div(batch, count) * kPeriod;
    const int length = whole <= even + Tile::lag ? whole : even;
    begin = min(i64(index) * length, i64(batch) * kPeriod), end = min(begin + length, batch * kPeriod);
    floor_ = begin / kPeriod * kPeriod;
    ceiling_ = ceil_div(end, kPeriod) * kPeriod + Tile::margin_y * kPitch + Tile::margin_x;
  }

  // The rows that a layer must compute, if the last layer lags `halo` rows behind it.
  int first(int halo) const { return max(begin - halo - Tile::lead, floor_); }
  int last(int halo) const { return min(end + halo, ceiling_); }

  int begin, end;

 private:
  int floor_, ceiling_;
};

// Floats lie in planes of 16 bytes for each lane of a quad, so that a warp's eight rows are 512 bytes in a row.
template <Ring kRing, Port kPort>
class FloatRing {
  static constexpr int kParts = kPort.half() ? 1 : 2, kPlane = 4 * kRing.rows;

 public:
  FloatRing(char* crew, u32 place, u32 channel)
      : at_(reinterpret_cast<uint4*>(crew + kRing.offset) + channel / 32 * kParts * kPlane + 4 * place +
            channel / 8 % 4) {}

  __forceinline__ uint4 read(EightChannels& v, int rows_on) const {
    StoredEight<kPort> stored;
    for (int part = 0; part < kParts; ++part) stored.parts[part] = at_[part * kPlane + 4 * rows_on];
    return stored.read(v);
  }

  __forceinline__ void write(const EightChannels& v, uint4 halves, int rows_on) const {
    if constexpr (kPort.half())
      at_[4 * rows_on] = halves;
    else
      for (int i = 0; i < 8; i += 4)
        reinterpret_cast<float4&>(at_[i / 4 * kPlane + 4 * rows_on]) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
  }

 private:
  uint4* at_;
};

// Where a pixel is whole 16-byte chunks, each lies in a plane of its own, from which ldmatrix reads eight rows at once.
template <Ring kRing, Port kPort>
struct BitRing {
  static constexpr bool kChunked = kPort.depth() % 4 == 0;
  static constexpr int kRowBytes = kChunked ? 16 : 4 * kPort.depth();

  static constexpr int offset(u32 word) {
    return kRing.offset + (kChunked ? word / 4 * (kRing.rows + kRing.guard) * 16 + word % 4 * 4 : 4 * word);
  }

  static __forceinline__ void write(char* crew, u32 place, int word, u32 bits) {
    char* to = crew + offset(word) + place * kRowBytes;
    *reinterpret_cast<u32*>(to) = bits;
    if (place < kRing.guard) *reinterpret_cast<u32*>(to + kRing.rows * kRowBytes) = bits;
  }
};

// The left operand of a layer that reads a ring. K runs over the window's lines, each of which is its pixels' words
// one after the other, padded to Layer::run. That padding reads whatever follows, and its filters are zero.
template <class Layer, int Pitch>
class RingGather {
  using Bits = BitRing<Layer::input_ring, Layer::input>;
  static constexpr Window kWindow = Layer::window;
  static constexpr int kDepth = Layer::input.depth(), kPerLine = Layer::run / 4, kChunks = kWindow.y.size * kPerLine;
  static_assert(Bits::kChunked || kWindow.x.dilation == 1);

 public:
  static constexpr int kSlices = ceil_div(kChunks, 2);

  // For the 16 rows from `place`.
  RingGather(const char* crew, u32 place, int rows_on) {
    constexpr int kPlaces = Layer::input_ring.rows, kBack = kWindow.y.before * Pitch + kWindow.x.before;
    const u32 corner = (place + kPlaces - kBack) % kPlaces + rows_on, lane = threadIdx.x % 32;
    from_ = shared_address(crew) +
            (Bits::kChunked ? (corner + lane % 16) * 16 : (corner + lane / 4) * Bits::kRowBytes + lane % 4 * 4);
  }

  template <int Slice>
  __forceinline__ void fetch(u32 (&a)[4]) const {
    constexpr int kFirst = offset(2 * Slice), kSecond = offset(least(2 * Slice + 1, kChunks - 1));
    if constexpr (Bits::kChunked)
      load_matrices(a, from_ + threadIdx.x % 32 / 16 * (kSecond - kFirst) + kFirst);
    else
      for (int i = 0; i < 4; ++i) load<4>(a + i, from_ + (i / 2 ? kSecond : kFirst) + i % 2 * 8 * Bits::kRowBytes);
  }

  // All ones if this lane's word of a chunk is part of the window, and else zero.
  static u32 mask(int chunk) {
    return chunk < kChunks && chunk % kPerLine * 4 + threadIdx.x % 4 < kWindow.x.size * kDepth ? ~0u : 0;
  }

 private:
  static constexpr int offset(int chunk) {
    const int word = chunk % kPerLine * 4, rows = chunk / kPerLine * kWindow.y.dilation * Pitch;
    return (rows + word / kDepth * kWindow.x.dilation) * Bits::kRowBytes + Bits::offset(word % kDepth);
  }

  u32 from_;
};
