// The bits that a layer of a rolling block reads, in shared memory.
//
// Each 16-byte chunk of a pixel lies in a column of its own, with the rows in order, so that ldmatrix reads eight rows
// at once and a tap is a constant distance away. A tap outside the image reads the start of the column, which holds
// padding, from the same banks that it would have used. Each plane that is a term's has whole chunks.
//
// A shallow layer's bits are `doubled`: they are followed by their complement, and its filters likewise. Its product
// then counts the signs that agree, and padding of alternate bits agrees with just half of any filter's, so its sums
// need no term for the row or the border class.
#pragma once

#include "mainloop/gather.cuh"
#include "mainloop/rolling.cuh"
#include "ptx/copy.cuh"

// Row u is at u % rows. The last `before` are repeated ahead of them and the first `after` behind, so that no window
// wraps around. Bits from global memory are instead staged anew for each band.
struct Ring {
  static constexpr int kPaddingBytes = 256;
  int offset = 0, rows = 0, before = 0, after = 0, depth = 0;
  bool doubled = false, staged = false;
  int planes = 1;  // of that depth each

  constexpr bool present() const { return rows > 0; }
  constexpr int chunks() const { return ceil_div(depth << doubled, 4); }
  constexpr int column_bytes() const { return kPaddingBytes + ceil_div(before + rows + after, 8) * 128; }
  constexpr int place(u32 index, u32 word) const {
    return offset + kPaddingBytes + word / 4 * column_bytes() + index * 16 + word % 4 * 4;
  }
};

template <Ring kRing>
__forceinline__ void fill_with_padding(char* crew, int thread, int threads) {
  constexpr Ring kCopy = kRing;
  [[maybe_unused]] const u32 word = kCopy.doubled ? 0x55555555 : 0;  // a ring may be empty
  for (int i = thread; i < kCopy.planes * kCopy.chunks() * kCopy.column_bytes() / 16; i += threads)
    reinterpret_cast<uint4*>(crew + kCopy.offset)[i] = {word, word, word, word};
}

// Writes a strip's rows to a ring, in every block of the cluster. The others' barriers count their bytes.
template <RollingTile Tile, Ring kRing, int Cluster>
class RingWriter {
  static constexpr int kRows = kRing.rows, kBefore = kRing.before, kAfter = kRing.after;

 public:
  __forceinline__ RingWriter(const Turn<Tile>& turn, const Strip<Tile>& strip, Barrier& written)
      : turn_(turn), written_(written), first_(turn.place_in(most(1, kRows), strip.row)) {}

  // By each warp. The first of those with these rows expects so many words of each from elsewhere.
  __forceinline__ void expect_the_rest(int words) const {
    constexpr int kStrip = Strip<Tile>::kRows;
    const auto within_strip = [](int rows) { return max(0, min(rows, kStrip)); };
    const int rows = kStrip + within_strip(kAfter - first_) + within_strip(first_ + kStrip - kRows + kBefore);
    if (threadIdx.x % 32 == 0) written_.arrive_expecting(turn_.share ? 0 : rows * (4 * words << kRing.doubled));
  }

  // Some adjacent words of one row.
  template <int Words>
  __forceinline__ void write(int pixel, u32 word, const u32* bits) const {
    constexpr Ring kCopy = kRing;
    const int place = first_ + pixel, repeat = place < kAfter ? kRows : place >= kRows - kBefore ? -kRows : 0;
#pragma unroll
    for (int part = 0; part <= kCopy.doubled; ++part) {
      u32 own[Words];
      for (int i = 0; i < Words; ++i) own[i] = part ? ~bits[i] : bits[i];
      char* to = turn_.memory + kCopy.place(kBefore + place, part * kCopy.depth + word);
      store<Words>(to, own);
      if (kBefore + kAfter > 0 && repeat) store<Words>(to + 16 * repeat, own);
    }
  }

 private:
  template <int Words>
  __forceinline__ void store(char* to, const u32* words) const {
    store_words<Words>(reinterpret_cast<u32*>(to), words);
    if constexpr (Cluster > 1)
      for (int other = 1; other < Cluster; ++other) written_.send<Words>(blockIdx.y ^ other, to, words);
  }

  const Turn<Tile>& turn_;
  Barrier& written_;
  int first_;
};

// A layer's input rows, for a band of its own.
template <RollingTile Tile, class Layer>
class StagedRows {
  static constexpr Ring kRing = Layer::input_ring;
  static constexpr Port kInput = Layer::input;
  static constexpr int kWords = gcd(4, kRing.depth), kDepth = kRing.planes * kRing.depth, kPieces = kDepth / kWords,
                       kThreads = 128 * Tile::teams;
  static constexpr int kStrideY = Layer::window.y.stride, kStrideX = Layer::window.x.stride;

 public:
  // The input row that a window would start at, but for its padding.
  static __forceinline__ int under(int row) {
    if (kStrideY * kStrideX == 1 && same(kInput.height, Layer::height) && same(kInput.width, Layer::width)) return row;
    const auto [image, y, x] = BatchRows<Tile>::site_of(row);
    return (image * kInput.height + y * kStrideY) * kInput.width + x * kStrideX;
  }

  static __forceinline__ void request(const Arguments<1>& arguments, const Turn<Tile>& turn, int band) {
    const int first = under(band) - kRing.before;
    for_each_piece(turn, [&](char* to, int index, int word) BNNRT_INLINE {
      if (const u32 row = first + index; row < arguments.batch * kInput.height * kInput.width)
        copy_soon<4 * kWords>(to, arguments.inputs[0] + (i64(row) * kDepth + word) * 4);
    });
  }

  // By the same threads, once their copies have arrived.
  static __forceinline__ void complete(const Turn<Tile>& turn) {
    constexpr Ring kCopy = kRing;
    if constexpr (kCopy.doubled)
      for_each_piece(turn, [&](char* from, int index, int word) BNNRT_INLINE {
        u32 bits[kWords];
        load<4 * kWords>(bits, shared_address(from));
        for (u32& own : bits) own = ~own;
        store_words<kWords>(reinterpret_cast<u32*>(turn.memory + kCopy.place(index, kCopy.depth + word)), bits);
      });
  }

 private:
  static __forceinline__ void for_each_piece(const Turn<Tile>& turn, auto body) {
    constexpr Ring kCopy = kRing;
    constexpr int kCount = (kCopy.before + kCopy.rows + kCopy.after) * kPieces;
#pragma unroll 4
    for (int first = 0; first < kCount; first += kThreads)
      if (const u32 piece = first + turn.thread; first + kThreads <= kCount || piece < kCount) {
        const u32 word = piece % kPieces * kWords, spare = word / kCopy.depth * (-kCopy.depth & 3);
        body(turn.memory + kCopy.place(piece / kPieces, kCopy.planes > 1 ? word + spare : word), piece / kPieces, word);
      }
  }
};

// One tile's left operand. K runs over the taps, and a pixel's chunks. Half of the lanes point ldmatrix at the first
// chunk of a slice, and half at the second. A general kernel's ring is laid out for its widest image, and only the
// distance from line to line follows the width at hand.
template <RollingTile Tile, class Layer>
class RingGather {
  static constexpr Ring kRing = Layer::input_ring;
  static constexpr Window kWindow = Layer::window;
  static constexpr int kChunks = kWindow.area() * kRing.chunks();
  static constexpr bool kGeneral = BatchRows<Tile>::kGeneral;
  static constexpr int kFixedWidth = kGeneral ? 0 : int(Layer::input.width);

  struct Chunk {
    int start, distance;  // in bytes
    u32 losing;           // see Edges
    int line;

    static constexpr Chunk at(int index) {
      const int own = least(index, kChunks - 1), tap = own / kRing.chunks();
      const int line = tap / kWindow.x.size, column = tap % kWindow.x.size;
      const u32 losing = !kGeneral          ? Tile::edges_y.losing(kWindow.y, line, Layer::input.height) |
                                                  Tile::edges_x.losing(kWindow.x, column, Layer::input.width)
                         : kWindow.padded() ? 1 << line | 1 << (kWindow.y.size + column)
                                            : 0;
      return {own % kRing.chunks() * kRing.column_bytes(),
              16 * (line * kWindow.y.dilation * kFixedWidth + column * kWindow.x.dilation),
              index < kChunks || kRing.doubled ? losing : kEveryPixel, line};
    }
  };

 public:
  static constexpr int kSlices = ceil_div(kChunks, 2);

  RingGather() = default;
  __forceinline__ RingGather(const Turn<Tile>& turn, const Strip<Tile>& strip, int tile)
      : padding_(shared_address(turn.memory) + kRing.offset) {
    using Staged = StagedRows<Tile, Layer>;
    const int pixel = strip.pixel(2 * tile + threadIdx.x / 8 % 2, threadIdx.x % 8);
    const u32 index = kRing.staged ? Staged::under(strip.row + pixel) - Staged::under(turn.band - Layer::lag)
                                   : turn.place_in(kRing.rows, strip.row) + pixel;
    corner_ = padding_ + Ring::kPaddingBytes + 16 * index;
    u32 edges = strip.edges;
    if constexpr (kGeneral) {
      corner_ += 16 * (kRing.before - kWindow.y.before * Layer::input.width - kWindow.x.before);
      edges = Gather<Layer>::outside(strip.place_in_image()) | kEveryPixel;
    }
    edges_ = (kWindow.padded() ? pure_shuffle(edges, pixel) : kEveryPixel) << 16 * second();
  }

  template <int Plane, int Slice>
  __forceinline__ void fetch(u32 (&a)[4]) const {
    constexpr int kPlane = Plane * kRing.chunks() * kRing.column_bytes();
    constexpr Chunk kFirst = Chunk::at(2 * Slice), kSecond = Chunk::at(2 * Slice + 1);
    constexpr u32 kLosing = kFirst.losing | kSecond.losing << 16;
    u32 own = corner_ + second() * u32(kSecond.start + kSecond.distance - kFirst.start - kFirst.distance);
    if constexpr (kGeneral)
      own += (kFirst.line + second() * (kSecond.line - kFirst.line)) * (16 * kWindow.y.dilation * Layer::input.width);
    const u32 padding = padding_ + own % 128 - kFirst.distance / 128 * 128;
    load_matrices(a, (edges_ & kLosing ? padding : own) + kPlane + kFirst.start + kFirst.distance);
  }

 private:
  static u32 second() { return threadIdx.x % 32 / 16; }

  u32 padding_, corner_, edges_;
};
