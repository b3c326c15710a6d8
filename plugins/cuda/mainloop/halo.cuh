// The pixels that a tile's windows touch, as halves in shared memory, some channels at a time.
//
// Pixels are numbered through the batch, so under each line of the filter a tile reads one range of them. The ranges
// are held Shape::line apart, which in a narrow image is where they lie anyway, and they overlap. No padding is held: a
// tap outside the image reads a row of zeros instead. A pixel takes an odd number of 16-byte chunks, so eight
// neighbours fall in different banks.
#pragma once

#include "epilogue/channels.cuh"
#include "mainloop/rows.cuh"
#include "ptx/copy.cuh"

BNNRT_CONCEPT(HaloShape, Its::slices, Its::stage_taps, Its::behind, Its::line, Its::pixels);

template <class Layer, HaloShape Shape>
class Halo {
  static constexpr Port kPort = Layer::input;
  static constexpr Window kWindow = Layer::window;
  static constexpr int kChunks = 2 * Shape::slices, kPitch = 16 * (kChunks + 1), kItems = Shape::pixels * kChunks;
  static constexpr u32 kPerImage = kPort.height * kPort.width;

 public:
  using Slot = uint4[Shape::pixels][kChunks + 1];
  struct alignas(128) Zeros {
    uint4 chunks[8 + kChunks];
  };

  explicit Halo(u32 first_row) : origin_(corner(Rows<Layer>::site_of(first_row)) - Shape::behind) {}

  // By `Threads` threads, each of which arrives at `filled`.
  template <int Threads>
  __forceinline__ void fill(Slot& slot, Barrier& filled, const Arguments<1>& arguments, int part, u32 thread) const {
    if constexpr (kWholeEights<kPort> && kPort.half()) {
      static_assert(Threads % kChunks == 0);
      const int chunk = thread % kChunks, channel = 8 * (part * kChunks + chunk);
      const u32 end = channel < kPort.channels ? arguments.batch * kPerImage : 0;
#pragma unroll 4
      for (u32 place = thread / kChunks; place < Shape::pixels; place += Threads / kChunks) {
        const u32 pixel = pixel_at(place);
        const char* from = arguments.inputs[0] + u64(pixel < end ? pixel : 0) * kPort.offset(0, 1, 0);
        copy_16_or_clear(&slot[place][chunk], from + (end ? 2 * channel : 0), pixel < end);
      }
      filled.arrive_after_copies();
    } else {
#pragma unroll 1
      for (u32 first = thread; first < kItems; first += kInFlight * Threads)
        convert<Threads>(slot, arguments, part, first);
      filled.arrive();
    }
  }

  // A lane's part in `ldmatrix`: one of the two chunks of a slice, for one of its warp's sixteen rows.
  class Reader {
   public:
    Reader(const Halo& halo, u32 first_row, const Zeros& zeros)
        : site_(Rows<Layer>::site_of(first_row + threadIdx.x % 16)),
          corner_((corner(site_) - halo.origin_) * kPitch + threadIdx.x % 32 / 16 * 16),
          zeros_(shared_address(&zeros)) {}

    // Of a tap's first slice; the others follow 32 bytes apart. Zeros are read in the banks that the pixel has.
    __forceinline__ u32 address(const Slot& slot, int line, int column) const {
      const u32 at = shared_address(slot) + corner_ + (line * Shape::line + column * kWindow.x.dilation) * kPitch;
      const bool inside = kPort.contains(kWindow.y.input(site_.y, line), kWindow.x.input(site_.x, column));
      return inside || !kWindow.padded() ? at : zeros_ | at % 128;
    }

   private:
    Site site_;
    u32 corner_, zeros_;
  };

 private:
  static constexpr int kInFlight = 6;  // chunks of a thread, where they pass through registers

  // The number of a window's first pixel. Before the batch it wraps round, and so lies past its end.
  static u32 corner(Site site) {
    return site.image * kPerImage + kWindow.y.input(site.y, 0) * kPort.width + kWindow.x.input(site.x, 0);
  }

  u32 pixel_at(u32 place) const {
    return origin_ + place + place / Shape::line * (kWindow.y.dilation * kPort.width - Shape::line);
  }

  // For float32, planes, and channels that are no whole eights.
  template <int Threads>
  __forceinline__ void convert(Slot& slot, const Arguments<1>& arguments, int part, u32 first) const {
    u32 loaded[kInFlight][8];
    uint4* cells[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 item = first + i * Threads < kItems ? first + i * Threads : first;
      const u32 place = kPort.channels_last ? item / kChunks : item % Shape::pixels, pixel = pixel_at(place);
      const int chunk = kPort.channels_last ? item % kChunks : item / Shape::pixels;
      const int channel = 8 * (part * kChunks + chunk);
      const int left = pixel < arguments.batch * kPerImage ? kPort.channels - channel : 0;
      const Site site{int(pixel / kPerImage), 0, int(pixel % kPerImage)};
      const char* from = arguments.inputs[0] + offset_of<kPort>(site, channel);
      constexpr int kVector = kWholeEights<kPort> ? 4 : 1;
#pragma unroll
      for (int c = 0; c < 8; c += kVector)
        load_if<kVector * kPort.element_bytes()>(loaded[i] + c, from + kPort.offset(0, 0, c),
                                                 left > (kPort.channels % 8 ? c : 0), 1);
      cells[i] = &slot[place][chunk];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto pair = [&](int c) {
        const u32 low = loaded[i][c], high = loaded[i][c + 1];
        return kPort.half() ? low | high << 16 : to_halves(__uint_as_float(low), __uint_as_float(high));
      };
      *cells[i] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  u32 origin_;
};
