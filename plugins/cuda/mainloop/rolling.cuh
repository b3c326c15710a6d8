// Who holds which rows of a rolling block. The rows are the batch's pixels, in order.
//
// A crew rolls down its segment of them, Tile::band at a turn, and each layer's band lags behind the one before by as
// much as its window reaches. Rows are dealt to warps in strips, round and round, so a row stays with one thread
// through all the layers. When a layer lags, only the strips that leave the front of the band give way, to those that
// enter at its back.
#pragma once

#include "mainloop/rows.cuh"

BNNRT_CONCEPT(RollingTile, Its::crews, Its::teams, Its::across, Its::tiles, Its::unit, Its::band, Its::edges_y,
              Its::edges_x, Its::lag, Its::lead, Its::crew_bytes, Its::pixels, Its::images_before);

// A pixel's flags along one axis, from bit `shift`: whether it is within 1, 2... `before` pixels of the start, and then
// whether it is within 1, 2... `after` of the end. All the layers share those.
//
// In a general kernel, which of them stand for a tap would depend on the size. So a strip holds its pixels' places
// instead, and each layer works out flags of its own: see `Gather::outside`.
struct Edges {
  Size length;
  int before, after, shift;

  constexpr u32 flags(int position) const {
    u32 near = 0;
    for (int i = 0; i < before; ++i) near |= position <= i ? 1 << i : 0;
    for (int i = 0; i < after; ++i) near |= position >= length - 1 - i ? 1 << (before + i) : 0;
    return near << shift;
  }

  // The flags of those pixels for which a place in the window is outside the image.
  constexpr u32 losing(Slide slide, int place, int inputs) const {
    int first = 0, last = 0;
    while (first < before && slide.input(first, place) < 0) ++first;
    while (last < after && slide.input(length - 1 - last, place) >= inputs) ++last;
    return (1 << first >> 1 | (1 << last >> 1) << before) << shift;
  }

  __forceinline__ int class_of(Interior interior, u32 flags) const {
    const auto count = [&](int bit, int bits) {
      return bits > 1 ? __popc(flags >> bit & (1 << bits) - 1) : flags >> bit & bits;
    };
    return interior.first - count(shift, interior.first) + count(shift + before, length - 1 - interior.last);
  }
};

constexpr u32 kEveryPixel = 1 << 15;  // a flag after those of both axes

template <RollingTile Tile>
struct BatchRows {
  static constexpr Size kHeight = Tile::edges_y.length, kWidth = Tile::edges_x.length, kPerImage{Tile::pixels};
  static constexpr Size kImagesBefore{Tile::images_before};  // that the first turn's later layers reach
  static constexpr bool kGeneral = !is_fixed(kHeight, kWidth);

  static __forceinline__ Site site_of(int row) {
    const u32 line = u32(row + kImagesBefore * kPerImage) / kWidth, image = line / kHeight;
    return {int(image) - kImagesBefore, int(line - image * kHeight),
            int(row + kImagesBefore * kPerImage - line * kWidth)};
  }

  // In a tensor with the channels last, a row's address needs no division: it is a sample of one pixel.
  static constexpr Port addressed(Port port) {
    return port.channels_last ? Port{port.encoding, port.channels, 1, 1, true} : port;
  }
  static __forceinline__ Site site_in(Port port, int row) {
    return port.channels_last ? Site{row, 0, 0} : site_of(row);
  }
};

// One crew's share of the rows. It stores those in [begin, end), for which its earlier layers compute some more.
template <RollingTile Tile>
struct Segment {
  static constexpr Size kPerImage = BatchRows<Tile>::kPerImage;
  static constexpr int kHalo = Tile::lag + Tile::lead;

  // Whole images need no rows before their own, so they are taken unless that is more uneven than the halo is long.
  __forceinline__ Segment(int batch, int index, int count) : rows(batch * kPerImage) {
    const int even = ceil_div(rows, 2 * count) * 2, whole = ceil_div(batch, count) * kPerImage;
    const int length = whole <= even + kHalo ? whole : even;
    begin = min(i64(index) * length, i64(rows)), end = min(begin + length, rows);
    first = max(begin - kHalo, begin / kPerImage * kPerImage);
    turns = begin < end ? ceil_div(end - first + Tile::lag, Tile::band) : 0;
  }

  bool stores(int row) const { return u32(row - begin) < u32(end - begin); }
  int nearest(int row) const { return max(0, min(row, rows - 1)); }

  int rows, begin, end, first, turns;
};

// A warp's rows: sixteen of each of its team's tiles.
template <RollingTile Tile>
class Strip {
 public:
  static constexpr int kRows = 16 * Tile::tiles, kPixels = 2 * Tile::tiles;
  static_assert(kRows <= 32 && Tile::band % kRows == 0);

  // A quad's two rows of a tile are neighbours, which pool together. The later quads hold them the other way round,
  // so that the eight rows of a matrix differ modulo eight, and ldmatrix finds them in different banks.
  static int pixel(int index, int quad = threadIdx.x % 32 / 4) {
    return index / 2 * 16 + 2 * quad + (index % 2 ^ quad / 4);
  }

  // `band` is the first row of the first layer's.
  __forceinline__ Strip(int band, u32 home) : row(band + home), band_(band), home_(home) { find_edges(); }

  // How far into a layer's band it is.
  u32 place(int lag) const { return (home_ + lag) % Tile::band; }

  __forceinline__ void follow(int lag) {
    if (const int own = band_ - lag + place(lag); lag > 0 && own != row) row = own, find_edges();
  }

  // Of the pixel that has this lane's number.
  __forceinline__ Site place_in_image() const {
    return {0, int(edges / BatchRows<Tile>::kWidth), int(edges % BatchRows<Tile>::kWidth)};
  }

  template <class Layer>
  __forceinline__ int border_class() const {
    constexpr Edges kY = Tile::edges_y, kX = Tile::edges_x;
    if constexpr (BatchRows<Tile>::kGeneral)
      return ::border_class<Layer>(place_in_image());
    else
      return kY.class_of(Layer::interior_y, edges) * Layer::interior_x.classes + kX.class_of(Layer::interior_x, edges);
  }

  int row;    // its first
  u32 edges;  // of that pixel

 private:
  __forceinline__ void find_edges() {
    constexpr Edges kY = Tile::edges_y, kX = Tile::edges_x;
    const Site site = BatchRows<Tile>::site_of(row + threadIdx.x % kRows);
    edges = BatchRows<Tile>::kGeneral ? site.y * kX.length + site.x : kY.flags(site.y) | kX.flags(site.x) | kEveryPixel;
  }

  int band_;
  u32 home_;
};

// What a warp knows of the turn that it is in.
template <RollingTile Tile>
struct Turn {
  // The crews' memory begins at `first`.
  __forceinline__ Turn(char* first, int batch, int warp)
      : crew(Tile::crews > 1 ? warp / 4 / Tile::teams : 0),
        share(warp / 4 % Tile::across),
        home((warp / 4 % Tile::teams / Tile::across * 4 + warp % 4) * Strip<Tile>::kRows),
        memory(first + crew * Tile::crew_bytes),
        segment(batch, crew * gridDim.x + blockIdx.x, crews_at(batch) * gridDim.x) {}

  // With few rows, most of a crew's time goes to its halo, and more crews would only slow one another.
  static int crews_at(int batch) {
    return batch * BatchRows<Tile>::kPerImage > Tile::band * gridDim.x ? Tile::crews : 1;
  }

  void meet() const { sync_threads<128 * Tile::teams>(crew); }

  u32 place_in(u32 ring_rows, int row) const { return (row - segment.first + Tile::lag) % ring_rows; }

  // The word of a pixel that is this team's `group`. The owners take Tile::unit words each, round and round.
  int word(int group, int cluster) const {
    const int owner = (cluster > 1 ? blockIdx.y * Tile::across : 0) + share;
    return (group / Tile::unit * cluster * Tile::across + owner) * Tile::unit + group % Tile::unit;
  }

  int crew;
  int share;  // which of the teams that have the same rows
  u32 home;   // its strip's place in the first layer's band
  u32 thread = threadIdx.x % (128 * Tile::teams);
  char* memory;  // the crew's
  Segment<Tile> segment;
  int number = 0;
  int band = segment.first;  // the first row of the first layer's
};
