// The left operand of the implicit matrix product, read from the image straight into fragment registers.
//
// The order of K is ours to choose, so long as the filters follow it (plugins/specialiser/operands.py). K is a list of
// units, each L::vector adjacent elements of one pixel, and lane t of a quad loads units t, t + 4, t + 8 and so on.
// Units run over (filter row, filter column, channel), or with L::lanes_along_x over (channel, row, column); the
// innermost axis is padded to L::run units. Padding, of the image or of K, reads zeros.
#pragma once

#include "layer.cuh"

namespace bnnrt {

template <class L>
class Gather {
  static constexpr Port kPort = L::input;
  static constexpr Window kWindow = L::window;
  static constexpr int kChannelUnits = kPort.depth() / L::vector;
  static constexpr int kUnits = L::run * kWindow.y.size * (L::lanes_along_x ? kChannelUnits : kWindow.x.size);
  // Then a lane's units lie a constant distance from its quad's, and every load's offset is an immediate.
  static constexpr bool kRegular = L::run % 4 == 0;
  static_assert(kPort.depth() % L::vector == 0 && (L::vector == 1 || kPort.channels_last));

  struct Unit {
    int row, column, channel;

    static constexpr Unit at(int index) {
      const int inner = index % L::run, outer = index / L::run;
      if (L::lanes_along_x) return {outer % kWindow.y.size, inner, outer / kWindow.y.size};
      return {outer / kWindow.x.size, outer % kWindow.x.size, inner};
    }
    constexpr bool real() const { return row < kWindow.y.size && column < kWindow.x.size && channel < kChannelUnits; }
    constexpr int offset() const {
      return kPort.offset(row * kWindow.y.dilation, column * kWindow.x.dilation, channel * L::vector);
    }
    constexpr bool readable(Site site) const {
      return real() &&
             (!kWindow.padded() || kPort.contains(kWindow.y.input(site.y, row), kWindow.x.input(site.x, column)));
    }
  };

 public:
  static constexpr int kLoads = ceil_div(kUnits, 4);
  static constexpr int kLoadBytes = L::vector * kPort.element_bytes();
  static constexpr int kLoadRegisters = ceil_div(kLoadBytes, 4);

  // Everything that depends on the two rows' places in their images, but not on which images those are.
  __forceinline__ Gather(const char* input, const Site (&sites)[2]) {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      corner_[half] = corner(input, sites[half]) + (kRegular ? Unit::at(t).offset() : 0);
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const Unit unit = unit_of(load, t);
        if (load % 32 == 0) readable_[half][load / 32] = 0;
        if (!always_readable(load)) readable_[half][load / 32] |= u32(unit.readable(sites[half])) << load % 32;
        if constexpr (!kRegular) offsets_[load] = unit.offset();
      }
    }
  }

  // Loads [First, First + Count) of both rows.
  template <int First, int Count>
  __forceinline__ void fetch(u32 (&to)[2][Count * kLoadRegisters], const int (&images)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* corner = corner_[half] + images[half] * kPort.bytes();
#pragma unroll
      for (int load = First; load < First + Count; ++load) {
        u32* registers = to[half] + (load - First) * kLoadRegisters;
        if (load >= kLoads) {
          for (int i = 0; i < kLoadRegisters; ++i) registers[i] = 0;
          continue;
        }
        const char* from = corner + (kRegular ? Unit::at(4 * load).offset() : offsets_[load]);
        if (always_readable(load))
          bnnrt::load<kLoadBytes>(registers, from);
        else
          load_if<kLoadBytes>(registers, from, readable_[half][load / 32], 1u << load % 32);
      }
    }
  }

  // One load whose number is known only at run time.
  static __forceinline__ void fetch_one(u32* to, const char* input, Site site, int load) {
    const Unit unit = unit_of(load, threadIdx.x % 4);
    load_if<kLoadBytes>(to, corner(input, site) + site.image * kPort.bytes() + unit.offset(), unit.readable(site), 1);
  }

 private:
  static const char* corner(const char* input, Site site) {
    return input + kPort.offset(kWindow.y.input(site.y, 0), kWindow.x.input(site.x, 0), 0);
  }

  static constexpr Unit unit_of(int load, int t) {
    if (!kRegular) return Unit::at(4 * load + t);
    Unit unit = Unit::at(4 * load);
    (L::lanes_along_x ? unit.column : unit.channel) += t;
    return unit;
  }

  static constexpr bool always_readable(int load) {
    for (int t = 0; t < 4; ++t)
      if (!unit_of(load, t).real()) return false;
    return !kWindow.padded();
  }

  const char* corner_[2];
  u32 readable_[2][ceil_div(kLoads, 32)];
  int offsets_[kRegular ? 1 : kLoads];
};

}  // namespace bnnrt
