// A rolling block's residual stream: one layer's values, in the registers of the threads that summed them.
#pragma once

#include "epilogue/steps.cuh"
#include "mainloop/rolling.cuh"

template <Port kPort, int Groups, int Pixels>
struct Stream {
  StoredEight<kPort> at[Groups][Pixels];

  // For a strip that has just changed its rows. It takes up those that it left here in the turn before.
  __forceinline__ void exchange(char* parked, int strip) {
    constexpr int kParts = sizeof at[0][0] / 16, kCount = Groups * Pixels * kParts;
    const u32 own = shared_address(parked) + (strip * 2 * kCount * 32 + threadIdx.x % 32) * 8;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      uint4& part = at[i / kParts / Pixels][i / kParts % Pixels].parts[i % kParts];
      exchange_in_shared(own + 512 * i, part.x, part.y), exchange_in_shared(own + 512 * i + 256, part.z, part.w);
    }
  }
};

// Stores the 2x2 pool of a layer's values, just as a reader would have made it from the stored ones. A thread holds one
// line of a window. The upper ones wait in a ring of Layer::pool_windows, for this turn's lower lines or a later one's.
template <BlockShape Block, RollingTile Tile, class Layer>
class StreamPool {
  using Rows = BatchRows<Tile>;
  static constexpr Port kPooled = Layer::pooled_values;
  static constexpr int kPlane = 4 * Layer::pool_windows;

 public:
  static __forceinline__ void run(char* tensor, const auto& stream, const Turn<Tile>& turn, const Strip<Tile>& strip) {
    each_line(stream, turn, strip, false,
              [](float4* waiting, EightChannels& left, const EightChannels& right, int, int) BNNRT_INLINE {
                combine(left, right);
                for (int i = 0; i < 8; i += 4)
                  waiting[i / 4 * kPlane] = {left[i], left[i + 1], left[i + 2], left[i + 3]};
              });
    turn.meet();
    each_line(stream, turn, strip, true,
              [&](const float4* waiting, const EightChannels& left, const EightChannels& right, int window, int channel)
                  BNNRT_INLINE {
                    const float4 low = waiting[0], high = waiting[kPlane];
                    EightChannels pooled{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
                    combine(pooled, left), combine(pooled, right);
                    if constexpr (Layer::pooled_by != Reduce::kMax)
                      for (float& value : pooled) value /= 4;
                    const int line = window / kPooled.width;
                    const Site site{line / kPooled.height, line % kPooled.height, window % kPooled.width};
                    write_eight<Rows::addressed(kPooled)>(tensor, kPooled.channels_last ? Site{window, 0, 0} : site,
                                                          channel, pooled, as_halves(pooled));
                  });
  }

 private:
  static __forceinline__ void each_line(const auto& stream, const Turn<Tile>& turn, const Strip<Tile>& strip,
                                        bool lower, auto body) {
#pragma unroll
    for (int tile = 0; tile < Tile::tiles; ++tile) {
      const int row = strip.row + strip.pixel(2 * tile) / 2 * 2;
      const u32 line = u32(row) / Rows::kWidth, window = line / 2 * kPooled.width + u32(row) % Rows::kWidth / 2;
      if (line % 2 != lower || (lower ? !turn.segment.stores(row) : row < 0)) continue;
      float4* waiting = reinterpret_cast<float4*>(turn.memory + Layer::pool_offset) +
                        turn.share * Layer::groups * 2 * kPlane + window % Layer::pool_windows * 4 + threadIdx.x % 4;
#pragma unroll
      for (int group = 0; group < Layer::groups; ++group) {
        EightChannels pair[2];
        const auto* own = stream.at[group] + 2 * tile;
        const bool swapped = lower && Layer::pooled_by != Reduce::kMax && strip.pixel(0) % 2;  // where order matters
        for (int i = 0; i < 2; ++i) own[i].or_else(swapped, own[1 - i]).read(pair[i]);
        body(waiting + group * 2 * kPlane, pair[0], pair[1], window,
             32 * turn.word(group, Block::cluster) + threadIdx.x % 4 * 8);
      }
    }
  }

  static __forceinline__ void combine(EightChannels& to, const EightChannels& more) {
    for (int i = 0; i < 8; ++i) to[i] = Layer::pooled_by == Reduce::kMax ? larger(to[i], more[i]) : to[i] + more[i];
  }
};
