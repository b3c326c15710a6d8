// The pixels that a tile's windows touch, as halves in shared memory, some channels at a time.
//
// Pixels are numbered through the batch, so under each line of the filter a tile reads one range of them. The ranges
// are held Shape::line apart, which in a narrow image is where they lie anyway, and they overlap. No padding is held: a
// tap outside the image reads a row of zeros instead. A pixel's 16-byte chunks are swizzled, so that eight
// neighbours fall in different banks. Padding each pixel would do that too, but make its copy 2.6 times as dear.
#pragma once

#include "epilogue/channels.cuh"
#include "mainloop/rows.cuh"
#include "ptx/copy.cuh"

BNNRT_CONCEPT(HaloShape, Its::slices, Its::behind, Its::line, Its::pixels, Its::per_image);

template <class Layer, HaloShape Shape>
class Halo {
  static constexpr Port kPort = Layer::input;
  static constexpr Window kWindow = Layer::window;
  static constexpr int kChunks = 2 * Shape::slices, kPitch = kChunks > 4 ? 128 : 16 * kChunks,
                       kItems = Shape::pixels * kChunks;
  static constexpr Size kPerImage{Shape::per_image};

 public:
  struct alignas(128) Row {
    uint4 chunks[8];  // one in each group of banks
  };
  using Slot = Row[ceil_div(Shape::pixels * kPitch, 128)];

  explicit Halo(u32 first_row) : origin_(corner(Rows<Layer>::site_of(first_row)) - Shape::behind) {}

  // Whether fill() only starts copies, which await_copies() or Barrier::expect_own_copies() must follow.
  static constexpr bool kCopied = kWholeEights<kPort> && kPort.half();

  template <int Threads>
  __forceinline__ void fill(Slot& slot, const Arguments<1>& arguments, int part, u32 thread) const {
    if constexpr (kCopied) {
      constexpr int kStep = Threads / kChunks;
      const int chunk = thread % kChunks, channel = 8 * (part * kChunks + chunk), first = thread / kChunks;
      const u32 end = kPort.channels % (8 * kChunks) == 0 || channel < kPort.channels ? arguments.batch * kPerImage : 0;
      const char* from = arguments.inputs[0] + 2 * channel;
      if (Threads % kChunks && first == kStep) return;
#pragma unroll
      for (int place = 0; place < Shape::pixels; place += kStep) {
        const u32 pixel = pixel_at(first + place);
        if (place + kStep <= Shape::pixels || first + place < Shape::pixels)
          copy_16_or_clear(cell(slot, first + place, chunk), from + u64(pixel) * kPort.pixel_bytes(), pixel < end);
      }
    } else {
#pragma unroll 1
      for (u32 first = thread; first < kItems; first += kInFlight * Threads)
        convert<Threads>(slot, arguments, part, first);
    }
  }

  // A lane's part in `ldmatrix`: one of the two chunks of a slice, for one of its warp's sixteen rows.
  class Reader {
   public:
    Reader(const Halo& halo, u32 first_row, const Row& zeros)
        : site_(Rows<Layer>::site_of(first_row + threadIdx.x % 16)),
          corner_((corner(site_) - halo.origin_) * kPitch + threadIdx.x % 32 / 16 * 16),
          zeros_(shared_address(&zeros)) {}

    // Zeros are read in the banks that the pixel has.
    __forceinline__ u32 address(const Slot& slot, int line, int column, int slice) const {
      const int tap = line * Shape::line + column * kWindow.x.dilation;
      const u32 at = swizzled(shared_address(slot) + corner_ + tap * kPitch);
      const bool inside = kPort.contains(kWindow.y.input(site_.y, line), kWindow.x.input(site_.x, column));
      return (inside || !kWindow.padded() ? at : zeros_ | at % 128) ^ 32 * slice;
    }

   private:
    Site site_;
    u32 corner_, zeros_;
  };

 private:
  static constexpr int kInFlight = 6;  // chunks of a thread, where they pass through registers

  static u32 swizzled(u32 address) { return address ^ (address / 8 & kPitch - 16); }
  static u32 cell(Slot& slot, u32 place, int chunk) {
    return swizzled(shared_address(slot) + place * kPitch + 16 * chunk);
  }

  // The number of a window's first pixel. Before the batch it wraps round, and so lies past its end.
  static u32 corner(Site site) {
    return site.image * u32(kPerImage) + kWindow.y.input(site.y, 0) * kPort.width + kWindow.x.input(site.x, 0);
  }

  u32 pixel_at(u32 place) const {
    return origin_ + place + place / Shape::line * (kWindow.y.dilation * kPort.width - Shape::line);
  }

  // For float32, planes, and channels that are no whole eights.
  template <int Threads>
  __forceinline__ void convert(Slot& slot, const Arguments<1>& arguments, int part, u32 first) const {
    u32 loaded[kInFlight][8], cells[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 item = first + i * Threads < kItems ? first + i * Threads : first;
      const u32 place = kPort.channels_last ? item / kChunks : item % Shape::pixels, pixel = pixel_at(place);
      const int chunk = kPort.channels_last ? item % kChunks : item / Shape::pixels;
      const int channel = 8 * (part * kChunks + chunk);
      const int left = pixel < u32(arguments.batch * kPerImage) ? kPort.channels - channel : 0;
      const Site site{int(pixel / kPerImage), 0, int(pixel % kPerImage)};
      const char* from = arguments.inputs[0] + offset_of<kPort>(site, channel);
      constexpr int kVector = kWholeEights<kPort> ? 4 : 1;
#pragma unroll
      for (int c = 0; c < 8; c += kVector)
        load_if<kVector * kPort.element_bytes()>(loaded[i] + c, from + kPort.offset(0, 0, c),
                                                 left > (kPort.channels % 8 ? c : 0), 1);
      cells[i] = cell(slot, place, chunk);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto pair = [&](int c) {
        const u32 low = loaded[i][c], high = loaded[i][c + 1];
        return kPort.half() ? low | high << 16 : to_halves(__uint_as_float(low), __uint_as_float(high));
      };
      store_shared(cells[i], {pair(0), pair(2), pair(4), pair(6)});
    }
  }

  u32 origin_;
};
