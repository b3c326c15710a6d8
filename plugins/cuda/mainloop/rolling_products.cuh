// Issues a team's products in a rolling block, for each of its tiles. The caller waits for the last of them.
#pragma once

#include "mainloop/bit_ring.cuh"
#include "mainloop/operand.cuh"

template <RollingTile Tile, class Layer>
struct RollingProducts {
  using A = Fragments<Layer>;

  // A stage is fetched while the one before it multiplies.
  template <Unit kUnit, bool CountsOnes>
  static __forceinline__ void from_ring(const auto& product, auto& sums, u32 (&ones)[Tile::tiles][4],
                                        const Turn<Tile>& turn, const Strip<Tile>& strip) {
    static_assert(RingGather<Tile, Layer>::kSlices == Layer::slices);
    RingGather<Tile, Layer> gathers[Tile::tiles];
    for (int tile = 0; tile < Tile::tiles; ++tile) gathers[tile] = {turn, strip, tile};
    constexpr int kSteps = ceil_div(Layer::slices, Layer::stage_slices) * Tile::tiles;
    unrolled<Operand<Layer>::kTerms * kSteps>([&](auto index) BNNRT_INLINE {
      constexpr Term kTerm = Layer::terms[index / kSteps];
      constexpr int kTile = index % Tile::tiles, kFirst = index % kSteps / Tile::tiles * Layer::stage_slices;
      constexpr int kCount = least(Layer::stage_slices, Layer::slices - kFirst);
      if constexpr (index % kSteps == 0 && kTerm.shift > 0) {
        for (int tile = 0; tile < Tile::tiles; ++tile) {
          product.finish(sums[tile]), shift_up(sums[tile], kTerm);
          if constexpr (CountsOnes) shift_up(ones[tile], kTerm);  // otherwise they are an earlier pass's, and whole
        }
      }
      u32 a[kCount][A::kParts][4];
      constexpr int kPlane = kTerm.plane;
      constexpr bool kCounts = CountsOnes && kTerm.counted;
      unrolled<kCount>([&](auto slice) BNNRT_INLINE {
        gathers[kTile].template fetch<kPlane, kFirst + slice>(a[slice][0]);
        if constexpr (kCounts && kUnit == Unit::kTuring)
          mma_sync<kUnit, Math::kXorBits>(ones[kTile], a[slice][0], 0, 0);
        else if constexpr (kCounts)
          mma_sync<kUnit, Math::kBits>(ones[kTile], a[slice][0], ~0u, ~0u);
        if constexpr (A::kGrouped)
          for (int i = 0; i < 4; ++i) a[slice][1][i] = ~a[slice][0][i];
      });
      A::template multiply<kTerm.filter_plane * Layer::slices + kFirst, (index >= Tile::tiles)>(product, sums[kTile],
                                                                                                a);
      if constexpr (index + 1 < Operand<Layer>::kTerms * kSteps) product.template wait<1>();
    });
  }

  // A float layer reads global memory, a stage ahead of its products.
  static __forceinline__ void from_image(const auto& product, auto& sums, const char* input, const Turn<Tile>& turn,
                                         const Strip<Tile>& strip) {
    constexpr int kLoads = Operand<Layer>::loads(Layer::stage_slices),
                  kStages = ceil_div(Layer::slices, Layer::stage_slices);
    static_assert(Operand<Layer>::kSlices == Layer::slices);
    u32 loaded[Tile::tiles][2][kLoads * Gather<Layer>::kLoadRegisters];
    const int row = turn.segment.nearest(strip.row + threadIdx.x % strip.kRows);
    const auto own = Gather<Layer>::origin(input, BatchRows<Tile>::site_of(row));
    typename Gather<Layer>::Origin origins[2 * Tile::tiles];
    for (int i = 0; i < 2 * Tile::tiles; ++i) {
      const u64 corner = __shfl_sync(kWholeWarp, u64(own.corner), strip.pixel(i));
      origins[i] = {reinterpret_cast<const char*>(corner),
                    Layer::window.padded() ? pure_shuffle(own.outside, strip.pixel(i)) : own.outside};
    }
    const auto fetch = [&](auto tile, auto stage) BNNRT_INLINE {
      for (int half = 0; half < 2; ++half)
        Gather<Layer>::template fetch_at<stage * kLoads, kLoads>(loaded[tile][half], origins[2 * tile + half]);
    };
    unrolled<Tile::tiles>([&](auto tile) BNNRT_INLINE { fetch(tile, Index<0>{}); });
    unrolled<kStages * Tile::tiles>([&](auto step) BNNRT_INLINE {
      constexpr int kTile = step % Tile::tiles, kStage = step / Tile::tiles, kFirst = kStage * Layer::stage_slices;
      u32 a[least(Layer::stage_slices, Layer::slices - kFirst)][A::kParts][4];
#pragma unroll
      for (int slice = 0; slice < sizeof a / sizeof a[0]; ++slice) A::split(a[slice], loaded[kTile], slice);
      if constexpr (kStage + 1 < kStages) fetch(Index<kTile>{}, Index<kStage + 1>{});
      A::template multiply<kFirst, (kFirst > 0)>(product, sums[kTile], a);
      product.template wait<0>();
    });
  }
};
