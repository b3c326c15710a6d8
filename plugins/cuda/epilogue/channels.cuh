// Float work is done on eight consecutive channels of one pixel at a time, which are one byte of a packed tensor.
#pragma once

#include "layer.cuh"

using EightChannels = float[8];

inline void write_eight(float* to, const EightChannels& v) {
  reinterpret_cast<float4*>(to)[0] = {v[0], v[1], v[2], v[3]};
  reinterpret_cast<float4*>(to)[1] = {v[4], v[5], v[6], v[7]};
}

inline uint4 as_halves(const EightChannels& v) {
  return {to_halves(v[0], v[1]), to_halves(v[2], v[3]), to_halves(v[4], v[5]), to_halves(v[6], v[7])};
}

inline void widen(EightChannels& v, uint4 halves) {
#pragma unroll
  for (int i = 0; i < 8; ++i) v[i] = from_half((&halves.x)[i / 2] >> i % 2 * 16);
}

inline void read_eight(EightChannels& v, const float* from) {
  const float4 low = reinterpret_cast<const float4*>(from)[0], high = reinterpret_cast<const float4*>(from)[1];
  v[0] = low.x, v[1] = low.y, v[2] = low.z, v[3] = low.w, v[4] = high.x, v[5] = high.y, v[6] = high.z, v[7] = high.w;
}

template <Port kPort>
constexpr bool kWholeEights = kPort.channels_last && kPort.channels % 8 == 0;

// Call a member function on a copy of a template argument. The argument itself is an object in global memory, and NVRTC
// 13.5 reads it from there at run time.
template <Port kPort>
__forceinline__ i64 offset_of(Site site, int element) {
  constexpr Port kCopy = kPort;
  return site.image * kCopy.bytes() + kCopy.offset(site.y, site.x, element);
}

// Eight channels as they are stored, so that their load can be issued long before they are used.
template <Port kPort>
struct StoredEight {
  static constexpr bool kHalf = kPort.half(), kUint8 = kPort.uint8();
  uint4 parts[kHalf || kUint8 ? 1 : 2];

  // Zeros, unless it is `present`.
  __forceinline__ void load(const char* tensor, Site site, int channel, bool present = true) {
    const char* from = tensor + offset_of<kPort>(site, channel);
#pragma unroll
    for (uint4& part : parts) load_if<(kUint8 ? 8 : 16)>(&part.x, from, present, 1), from += 16;
  }

  __forceinline__ void load_once(const char* tensor, Site site, int channel) {
    const char* from = tensor + offset_of<kPort>(site, channel);
#pragma unroll
    for (uint4& part : parts) part = ::load_once(from), from += 16;
  }

  // `halves` is v again.
  __forceinline__ void set(const EightChannels& v, uint4 halves) {
    if constexpr (kHalf)
      parts[0] = halves;
    else
      for (int i = 0; i < 8; ++i) (&parts[i / 4].x)[i % 4] = __float_as_uint(v[i]);
  }

  __forceinline__ StoredEight or_else(bool other_wanted, const StoredEight& other) const {
    StoredEight chosen;
    for (int i = 0; i < sizeof parts / 4; ++i)
      (&chosen.parts[i / 4].x)[i % 4] = other_wanted ? (&other.parts[i / 4].x)[i % 4] : (&parts[i / 4].x)[i % 4];
    return chosen;
  }

  // As floats, and as halves. The compiler drops the form that is not used.
  __forceinline__ uint4 read(EightChannels& v) const {
    if constexpr (kHalf)
      widen(v, parts[0]);
    else if constexpr (kUint8)
      for (int i = 0; i < 8; ++i) v[i] = u8((&parts[0].x)[i / 4] >> i % 4 * 8);
    else
      for (int i = 0; i < 8; ++i) v[i] = __uint_as_float((&parts[0].x)[i]);
    return kHalf ? parts[0] : as_halves(v);
  }
};

template <Port kTensor>
__forceinline__ float read_value(const char* tensor, Site site, int channel) {
  constexpr Port kPort = kTensor;
  if constexpr (kPort.packed()) {
    const u32* words = reinterpret_cast<const u32*>(tensor + offset_of<kPort>(site, channel / 32));
    int set = 0;
    for (int plane = 0; plane < kPort.planes(); ++plane)
      set += (words[plane * kPort.words()] >> channel % 32 & 1) << (kPort.positional() ? plane : 0);
    return kPort.low() + kPort.gain() * set;
  } else if constexpr (kPort.uint8()) {
    return u8(tensor[offset_of<kPort>(site, channel)]);
  } else {
    const char* from = tensor + offset_of<kPort>(site, channel);
    return kPort.half() ? from_half(*reinterpret_cast<const u16*>(from)) : *reinterpret_cast<const float*>(from);
  }
}

// The place inside the image that a border repeats.
template <Border kBorder>
__forceinline__ int repeated(int place, Size length) {
  if constexpr (kBorder == Border::kReflect) return length - 1 - abs(length - 1 - abs(place));
  if constexpr (kBorder == Border::kEdge) return max(0, min(place, length - 1));
  return kBorder == Border::kWrap ? u32(place + length) % length : place;
}

// Sets those of output channels [channel, channel + Count) that the source covers, and leaves the others.
template <Source kSource, int Count = 8>
__forceinline__ void read_pooled(EightChannels& v, const char* tensor, Site site, int channel) {
  constexpr Port kPort = kSource.port;
  constexpr Window kWindow = kSource.window;
  constexpr bool kVectors =
      Count == 8 && !kPort.packed() && kWholeEights<kPort> && (kSource.first | kSource.span) % 8 == 0;
  const int first = channel - kSource.first;
  if (first <= -8 || first >= kSource.span) return;
  const auto covers = [&](int i) { return kVectors || (i < Count && u32(first + i) < kSource.span); };
  const auto source_channel = [&](int i) {
    return kSource.span > kPort.channels ? (first + i) % kPort.channels : first + i;
  };

  EightChannels pooled;
  for (float& value : pooled) value = kSource.reduce == Reduce::kMax ? __uint_as_float(0xFF800000) : 0;
  int inside = 0;
#pragma unroll 9
  for (int place = 0; place < kWindow.area(); ++place) {
    const Site from{site.image, repeated<kSource.border>(kWindow.y.input(site.y, place / kWindow.x.size), kPort.height),
                    repeated<kSource.border>(kWindow.x.input(site.x, place % kWindow.x.size), kPort.width)};
    if (kWindow.padded() && !kPort.contains(from.y, from.x)) continue;
    ++inside;
    EightChannels seen = {};
    if constexpr (kVectors) {
      StoredEight<kPort> stored;
      if constexpr (kSource.read_once && !kPort.uint8())
        stored.load_once(tensor, from, source_channel(0));
      else
        stored.load(tensor, from, source_channel(0));
      stored.read(seen);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (covers(i)) seen[i] = read_value<kPort>(tensor, from, source_channel(i));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (kSource.reduce != Reduce::kMax)
        pooled[i] += seen[i];
      else
        pooled[i] = kWindow.one_tap() ? seen[i] : larger(pooled[i], seen[i]);
  }
  const float divisor = kSource.reduce == Reduce::kMean ? kWindow.area() : inside;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    if (covers(i)) v[i] = kSource.reduce == Reduce::kMax ? pooled[i] : pooled[i] / divisor;
}

// The same for several pixels. Where nothing is pooled, all their loads are issued before the first is used.
template <Source kSource, int Pixels>
__forceinline__ void read_pooled(EightChannels (&v)[Pixels], const char* tensor, const Site (&sites)[Pixels],
                                 int channel) {
  constexpr Port kPort = kSource.port;
  constexpr Window kWindow = kSource.window;
  if constexpr (!kPort.packed() && kWholeEights<kPort> && kSource.first == 0 && kSource.span == kPort.channels &&
                kWindow.one_tap() && kWindow.y.stride * kWindow.x.stride == 1 && !kWindow.padded()) {
    if (channel >= kPort.channels) return;
    StoredEight<kPort> stored[Pixels];
    for (int i = 0; i < Pixels; ++i) stored[i].load(tensor, sites[i], channel);
    for (int i = 0; i < Pixels; ++i) stored[i].read(v[i]);
  } else {
#pragma unroll
    for (int i = 0; i < Pixels; ++i) read_pooled<kSource>(v[i], tensor, sites[i], channel);
  }
}

// A gate that has one pixel, or one channel, has it for all. Past the layer's channels it reads its last ones.
template <Port kGate>
__forceinline__ void read_gate(EightChannels& v, const char* tensor, Site site, int channel) {
  constexpr Port kPort = kGate;
  const Site from{site.image, kPort.height > 1 ? site.y : 0, kPort.width > 1 ? site.x : 0};
  if constexpr (kWholeEights<kPort>) {
    StoredEight<kPort> stored;
    stored.load(tensor, from, min(channel, kPort.channels - 8));
    stored.read(v);
  } else {
    for (int i = 0; i < 8; ++i) v[i] = read_value<kPort>(tensor, from, min(channel + i, kPort.channels - 1));
  }
}

template <Port kPort>
__forceinline__ void write_value(char* tensor, Site site, int channel, float value) {
  char* to = tensor + offset_of<kPort>(site, channel);
  if constexpr (kPort.half())
    *reinterpret_cast<u16*>(to) = to_halves(value, 0);
  else
    *reinterpret_cast<float*>(to) = value;
}

// Channels beyond the tensor's are dropped. `halves` is v again.
template <Port kPort>
__forceinline__ void write_eight(char* tensor, Site site, int channel, const EightChannels& v, uint4 halves) {
  if constexpr (kWholeEights<kPort>) {
    if (channel >= kPort.channels) return;
    char* to = tensor + offset_of<kPort>(site, channel);
    if constexpr (kPort.half())
      *reinterpret_cast<uint4*>(to) = halves;
    else
      write_eight(reinterpret_cast<float*>(to), v);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (channel + i < kPort.channels) write_value<kPort>(tensor, site, channel + i, v[i]);
  }
}
