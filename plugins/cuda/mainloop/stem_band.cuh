// Stages a band of a stem's input in shared memory, as the halves that stem_conv.cuh multiplies.
//
// A thread takes a *quad* of four pixels at a time. Unless the image's width is a multiple of four, quads are not
// aligned and may lie across its edge, so their pixels are loaded one by one.
//
// A uint8 image, planar or not, is staged as pixels.cuh makes it. That is exact, so only its filters are ever split.
#pragma once

#include "mainloop/pixels.cuh"
#include "mainloop/split_halves.cuh"

template <class Layer, class Staged, int Threads, int Parts>
class BandStager {
  static constexpr Port kImage = Layer::input;
  static constexpr int kPlanes = kImage.channels, kBytes = kImage.element_bytes();
  static constexpr int kQuads = Staged::input.width / 2, kCount = Staged::input.height * kQuads;
  static_assert((kImage.uint8() || !kImage.channels_last) && Staged::margin % 4 == 0);

 public:
  using Band = uint2[Parts][kCount];

  // From that line on, and from Staged::margin before that column, which is a multiple of four.
  __forceinline__ BandStager(const char* image, int y, int x) : image_(image), y_(y), x_(x - Staged::margin) {}

  __forceinline__ void stage(Band& band, float scale) const {
    if constexpr (kImage.uint8())
      kImage.width % 4 == 0 ? stage_pixels<true>(band) : stage_pixels<false>(band);
    else
      kImage.width % 4 == 0 ? stage_floats<true>(band, scale) : stage_floats<false>(band, scale);
  }

 private:
  static constexpr int in_flight(int items, int at_most) {
    return ceil_div(ceil_div(items, Threads), ceil_div(ceil_div(items, Threads), at_most));
  }

  template <bool Aligned>
  __forceinline__ void stage_floats(Band& band, float scale) const {
    constexpr int kInFlight = in_flight(kCount, Aligned ? 16 : 6);
#pragma unroll 1
    for (u32 first = threadIdx.x; first < kCount; first += kInFlight * Threads) {
      u32 words[kInFlight][4];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const u32 quad = first + i * Threads, line = quad / kQuads;
        const int y = y_ + line / kPlanes, x = x_ + quad % kQuads * 4;
        const char* from = image_ + kImage.offset(y, x, line % kPlanes);
        for (int pixel = 0; pixel < (Aligned ? 1 : 4); ++pixel)
          load_if<(Aligned ? 4 : 1) * kBytes>(words[i] + pixel, from + pixel * kBytes,
                                              quad < kCount && kImage.contains(y, x + pixel), 1);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * Threads >= kCount) continue;
        const u32* own = words[i];
        if constexpr (kImage.half()) {
          band[0][first + i * Threads] =
              Aligned ? uint2{own[0], own[1]} : uint2{own[0] | own[1] << 16, own[2] | own[3] << 16};
        } else {
          u32 pairs[2][Parts];
          for (int j = 0; j < 2; ++j) split_into_halves(pairs[j], own + 2 * j, scale);
          for (int part = 0; part < Parts; ++part) band[part][first + i * Threads] = {pairs[0][part], pairs[1][part]};
        }
      }
    }
  }

  // A thread takes all the channels of its quad, which in either layout are as many words.
  template <bool Aligned>
  __forceinline__ void stage_pixels(Band& band) const {
    constexpr int kItems = kCount / kPlanes, kInFlight = in_flight(kItems, Aligned ? 12 : 2), kEach = Aligned ? 4 : 1;
    const auto place = [](int pixel, int plane) {
      return kImage.channels_last ? pixel * kPlanes + plane : 4 * plane + pixel;
    };
#pragma unroll 1
    for (u32 first = threadIdx.x; first < kItems; first += kInFlight * Threads) {
      u32 words[kInFlight][4 * kPlanes / kEach];
      bool inside[kInFlight][4];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const u32 item = first + i * Threads;
        const int y = y_ + item / kQuads, x = x_ + item % kQuads * 4;
        for (int pixel = 0; pixel < 4; ++pixel)
          inside[i][pixel] = item < kItems && kImage.contains(y, x + (Aligned ? 0 : pixel));
#pragma unroll
        for (int at = 0; at < 4 * kPlanes; at += kEach) {
          const int pixel = kImage.channels_last ? at / kPlanes : at % 4;
          const int plane = kImage.channels_last ? at % kPlanes : at / 4;
          load_if<kEach>(&words[i][at / kEach], image_ + kImage.offset(y, x + pixel, plane), inside[i][pixel], 1);
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const u32 item = first + i * Threads;
        if (item >= kItems) continue;
        unrolled<kPlanes>([&](auto plane) BNNRT_INLINE {
          const auto added = [&](int pixel) BNNRT_INLINE { return addend<Layer>(plane, -inside[i][pixel]); };
          const auto pair = [&](int pixel) BNNRT_INLINE {
            const int low = place(pixel, plane), high = place(pixel + 1, plane);
            return centred_halves(words[i][low / kEach], low % kEach, words[i][high / kEach], high % kEach,
                                  Aligned ? added(0) * 0x10001 : added(pixel) | added(pixel + 1) << 16);
          };
          band[0][(item / kQuads * kPlanes + plane) * kQuads + item % kQuads] = {pair(0), pair(2)};
        });
      }
    }
  }

  const char* image_;
  int y_, x_;
};
