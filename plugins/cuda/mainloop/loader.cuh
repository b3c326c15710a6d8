// Where a team's tiles of input are read from. A loader follows one run of tiles (see tile_scheduler.cuh): start()
// yields, for each of the lane's two rows, the address of its image in the first tile, and each advance() those of the
// next tile.
#pragma once

#include "mainloop/rows.cuh"
#include "ptx/copy.cuh"

// Asks the L2 cache, some tiles ahead, for the lines under the middle column of each row's window.
template <class Layer>
class Lookahead {
  static constexpr Port kPort = Layer::input;
  static constexpr Window kWindow = Layer::window;
  static constexpr int kPerLine = kPort.channels_last ? least(4, ceil_div(kPort.pixel_bytes(), 128)) : kPort.depth();
  // Lines that the stride does not skip are also those of the rows above and below, in other teams.
  static constexpr int kLines = least(kWindow.y.size, kWindow.y.stride),
                       kCount = least(3, ceil_div(kLines* kPerLine, 4));

 public:
  explicit Lookahead(const Site (&sites)[2]) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const int index = min(i / 2 * 4 + threadIdx.x % 4, kLines * kPerLine - 1), part = index % kPerLine;
      const int y = kWindow.y.input(sites[i % 2].y, (kWindow.y.size - kLines) / 2 + index / kPerLine);
      const int x = kWindow.x.input(sites[i % 2].x, kWindow.x.size / 2);
      offsets_[i] = kPort.offset(max(0, min(y, kPort.height - 1)), max(0, min(x, kPort.width - 1)),
                                 kPort.channels_last ? part * 128 / kPort.element_bytes() : part);
    }
  }

  __forceinline__ void request(const char* tensor, int first_image, int second_image) const {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i)
      prefetch_to_l2(tensor + (i % 2 ? second_image : first_image) * kPort.bytes() + offsets_[i]);
  }

 private:
  int offsets_[2 * kCount];
};

// Straight from global memory. Rows past the batch read its last image.
template <class Layer, class Tile>
class DirectLoader {
  static constexpr Size kImageStride = Layer::raster.image_stride;

 public:
  using Address = const char*;
  struct Ring {
    void initialise() {}
  };

  DirectLoader(const Arguments<1>& arguments, Ring&, u32&, u32, const Site (&sites)[2], int)
      : arguments_(arguments), images_{sites[0].image, sites[1].image}, lookahead_(sites) {}

  __forceinline__ void start(Address (&images)[2]) {
#pragma unroll
    for (int ahead = 1; ahead < Tile::lookahead; ++ahead) request(ahead);
    locate(images);
  }

  __forceinline__ void advance(Address (&images)[2]) {
    for (int& image : images_) image += kImageStride;
    locate(images);
  }

  void release() const {}

 private:
  int image(int half, int ahead) const { return min(images_[half] + ahead * kImageStride, arguments_.batch - 1); }
  void request(int ahead) const { lookahead_.request(arguments_.inputs[0], image(0, ahead), image(1, ahead)); }

  __forceinline__ void locate(Address (&images)[2]) const {
    for (int half = 0; half < 2; ++half) images[half] = arguments_.inputs[0] + image(half, 0) * Layer::input.bytes();
    if constexpr (Tile::lookahead > 0) request(Tile::lookahead);
  }

  const Arguments<1>& arguments_;
  int images_[2];
  Lookahead<Layer> lookahead_;
};

// Through a ring in shared memory. In a channels-last tensor, the lines that a tile's windows touch are one range of
// bytes, even across images, so one bulk copy brings them. Rows past the batch read what the slot held before.
template <class Layer, class Tile>
class StagedLoader {
  static constexpr Port kPort = Layer::input;
  static constexpr int kLineBytes = kPort.offset(1, 0, 0);
  static_assert(kPort.channels_last && kPort.bytes() % 16 == 0 && Layer::slot_bytes % 16 == 0);

 public:
  using Address = u32;
  struct Ring {
    alignas(16) char slots[Tile::slots][Layer::slot_bytes];
    Barrier arrived[Tile::slots];

    void initialise() {
      for (Barrier& barrier : arrived) barrier.initialise(1);
    }
  };

  // `turn` counts the tiles that have passed through the ring, over all runs.
  StagedLoader(const Arguments<1>& arguments, Ring& ring, u32& turn, u32 first_row, const Site (&sites)[2], int tiles)
      : arguments_(arguments), ring_(ring), turn_(turn), left_(tiles) {
    const Site first = Rows<Layer>::site_of(first_row), last = Rows<Layer>::site_of(first_row + 63);
    const int top = max(0, min(Layer::window.y.input(first.y, 0), kPort.height));
    const int bottom = max(0, min(Layer::window.y.input(last.y, Layer::window.y.size - 1) + 1, kPort.height));
    const int begin = top * kLineBytes / 16 * 16;
    next_ = first.image * kPort.bytes() + begin;
    bytes_ = max(16, ceil_div((last.image - first.image) * int(kPort.bytes()) + bottom * kLineBytes - begin, 16) * 16);
    for (int half = 0; half < 2; ++half)
      images_[half] = shared_address(ring.slots) + (sites[half].image - first.image) * int(kPort.bytes()) - begin;
  }

  __forceinline__ void start(Address (&images)[2]) {
#pragma unroll
    for (int ahead = 0; ahead < Tile::slots; ++ahead) request(ahead);
    locate(images);
  }

  __forceinline__ void advance(Address (&images)[2]) {
    ++turn_, --left_;
    locate(images);
  }

  // After advance(), once this warp's loads from the tile before have arrived.
  __forceinline__ void release() {
    sync_threads<128>(threadIdx.x / 128);
    request(Tile::slots - 1);
  }

 private:
  __forceinline__ void request(int ahead) {
    if (threadIdx.x % 128 == 0 && ahead < left_) {
      const u32 slot = (turn_ + ahead) % Tile::slots,
                bytes = min(i64(bytes_), arguments_.batch * kPort.bytes() - next_);
      ring_.arrived[slot].arrive_expecting(bytes);
      if (bytes) ring_.arrived[slot].copy(ring_.slots[slot], arguments_.inputs[0] + next_, bytes);
    }
    next_ += Layer::raster.image_stride * kPort.bytes();
  }

  __forceinline__ void locate(Address (&images)[2]) const {
    if (left_ > 0) ring_.arrived[turn_ % Tile::slots].wait(turn_ / Tile::slots);
    for (int half = 0; half < 2; ++half) images[half] = images_[half] + turn_ % Tile::slots * Layer::slot_bytes;
  }

  const Arguments<1>& arguments_;
  Ring& ring_;
  u32& turn_;
  int left_, bytes_;
  i64 next_;
  Address images_[2];
};
