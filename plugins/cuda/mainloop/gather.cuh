// The left operand of the implicit matrix product, read from the image straight into fragment registers.
//
// The order of K is ours to choose, so long as the filters follow it (plugins/specialiser/problems/operands.py). K is a
// list of cells, each Layer::vector adjacent elements of one pixel, and lane t of a quad loads cells t, t + 4, t + 8
// and so on. Cells run over (filter row, filter column, channel), or with Layer::lanes_along_x over (channel, row,
// column); the innermost axis is padded to Layer::run cells. Padding, of the image or of K, reads zeros.
//
// A cell of a uint8 image is a register of bytes, and then their addends, two to a register. So nothing waits for its
// load before `Fragments` makes halves of them.
#pragma once

#include "layer.cuh"
#include "mainloop/pixels.cuh"

// One plane of the input against one of the filters: see plugins/specialiser/problems/planes.py. Most layers have one.
struct Term {
  int plane, filter_plane, shift;
  bool counted;  // towards pop(a)
};

BNNRT_CONCEPT(GatheredLayer, Its::input, Its::window, Its::math, Its::filter_parts, Its::vector, Its::lanes_along_x,
              Its::run, Its::centring, Its::terms, Its::filter_planes);

template <GatheredLayer Layer>
class Gather {
  static constexpr Port kPort = Layer::input;
  static constexpr Window kWindow = Layer::window;
  static constexpr int kChannelCells = kPort.term_depth() / Layer::vector;
  static constexpr int kCells = Layer::run * kWindow.y.size * (Layer::lanes_along_x ? kChannelCells : kWindow.x.size);
  // Then a lane's cells lie a constant distance from its quad's, and every load's offset is an immediate.
  static constexpr bool kRegular = Layer::run % 4 == 0;
  static_assert(kPort.term_depth() % Layer::vector == 0 && (Layer::vector == 1 || kPort.channels_last));

  struct Cell {
    int row, column, channel;

    static constexpr Cell at(u32 index) {
      const int inner = index % Layer::run, outer = index / Layer::run;
      if (kWindow.area() == 1 && !Layer::lanes_along_x) return {0, 0, int(index)};
      if (Layer::lanes_along_x) return {outer % kWindow.y.size, inner, outer / kWindow.y.size};
      return {outer / kWindow.x.size, outer % kWindow.x.size, inner};
    }
    constexpr bool real() const { return row < kWindow.y.size && column < kWindow.x.size && channel < kChannelCells; }
    constexpr int offset() const {
      return kPort.offset(row * kWindow.y.dilation, column * kWindow.x.dilation, channel * Layer::vector);
    }
    constexpr bool readable(Site site) const {
      return real() &&
             (!kWindow.padded() || kPort.contains(kWindow.y.input(site.y, row), kWindow.x.input(site.x, column)));
    }
  };

 public:
  static constexpr int kLoads = ceil_div(kCells, 4);
  static constexpr int kPlaneBytes = 4 * kPort.words();
  static constexpr int kLoadBytes = Layer::vector * kPort.element_bytes();
  static constexpr int kLoadRegisters = ceil_div(kLoadBytes, 4) + (kPort.uint8() ? ceil_div(Layer::vector, 2) : 0);

  // Everything that depends on the two rows' places in their images, but not on which images those are.
  __forceinline__ explicit Gather(const Site (&sites)[2]) {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      corner_[half] = corner(sites[half]) + (kRegular ? Cell::at(t).offset() : 0);
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const Cell cell = cell_of(load, t);
        const int flag = flag_of(load);
        if (!always_readable(load)) readable_[half][flag / 32] |= u32(cell.readable(sites[half])) << flag % 32;
        if constexpr (!kRegular) offsets_[load] = cell.offset();
      }
    }
  }

  // Loads [First, First + Count) of both rows, given where their images are, for some planes one after the other.
  // Without Clear, padding is left as it is.
  template <int First, int Count, bool Clear, int FirstPlane = 0, int Planes = 1, class Address>
  __forceinline__ void fetch(u32 (&to)[2][Planes * Count * kLoadRegisters], const Address (&images)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Address corner = images[half] + corner_[half];
      if constexpr (sizeof corner == 8) pin(corner);
#pragma unroll
      for (int index = 0; index < Count * Planes; ++index) {  // the planes share a predicate
        const int load = First + index / Planes, plane = index % Planes;
        u32* registers = to[half] + (plane * Count + load - First) * kLoadRegisters;
        if (Clear || load >= kLoads)
          for (int i = 0; i < kLoadRegisters; ++i) registers[i] = 0;
        if (load >= kLoads) continue;
        const Address from =
            corner + (FirstPlane + plane) * kPlaneBytes + (kRegular ? Cell::at(4 * load).offset() : offsets_[load]);
        if (always_readable(load))
          ::load<kLoadBytes>(registers, from);
        else
          load_over<kLoadBytes>(registers, from, readable_[half][flag_of(load) / 32], 1u << flag_of(load) % 32);
        if constexpr (kPort.uint8()) {
          u32 flags = readable_[half][flag_of(load) / 32];
          if constexpr (Clear) pin(flags);  // or the addends of every stage are kept in registers
          set_addends(registers + 1, cell_of(load, threadIdx.x % 4), spread_bit(flags, flag_of(load) % 32));
        }
      }
    }
  }

  // The same, where the first load's number is known only at run time.
  template <int Count>
  static __forceinline__ void fetch_from(u32 (&to)[2][Count * kLoadRegisters], const char* input,
                                         const Site (&sites)[2], u32 first) {
#pragma unroll
    for (int i = 0; i < 2 * Count; ++i) {
      const Site site = sites[i % 2];
      const Cell cell = cell_of(first + i / 2, threadIdx.x % 4);
      const char* from = input + site.image * kPort.bytes() + corner(site) + cell.offset();
      load_if<kLoadBytes>(to[i % 2] + i / 2 * kLoadRegisters, from, cell.readable(site), 1);
      if constexpr (kPort.uint8()) set_addends(to[i % 2] + i / 2 * kLoadRegisters + 1, cell, -cell.readable(site));
    }
  }

  // For a kernel whose rows keep changing: where a pixel's window begins, and a flag for each of its lines and columns
  // that is outside the image. One lane can work this out for others.
  struct Origin {
    const char* corner;
    u32 outside;
  };

  static __forceinline__ Origin origin(const char* input, Site site) {
    return {input + site.image * kPort.bytes() + corner(site), outside(site) | kNoCell};
  }

  static __forceinline__ u32 outside(Site site) {
    static_assert(!kWindow.padded() || kWindow.y.size + kWindow.x.size < 32);
    u32 outside = 0;
    if constexpr (kWindow.padded()) {
      for (int row = 0; row < kWindow.y.size; ++row)
        outside |= u32(!kPort.contains(kWindow.y.input(site.y, row), 0)) << row;
      for (int column = 0; column < kWindow.x.size; ++column)
        outside |= u32(!kPort.contains(0, kWindow.x.input(site.x, column))) << (kWindow.y.size + column);
    }
    return outside;
  }

  template <int First, int Count>
  static __forceinline__ void fetch_at(u32 (&to)[Count * kLoadRegisters], Origin origin) {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int load = First; load < First + Count; ++load) {
      u32* registers = to + (load - First) * kLoadRegisters;
      const Cell cell = cell_of(load, t);
      const u32 flags = !cell.real()       ? kNoCell
                        : kWindow.padded() ? 1 << cell.row | 1 << (kWindow.y.size + cell.column)
                                           : 0;
      const bool inside = load < kLoads && (always_readable(load) || !(origin.outside & flags));
      const char* from =
          kRegular ? origin.corner + Cell::at(t).offset() + Cell::at(4 * load).offset() : origin.corner + cell.offset();
      load_if<kLoadBytes>(registers, from, inside, 1);
      if constexpr (kPort.uint8()) set_addends(registers + 1, cell, -inside);
    }
  }

 private:
  static constexpr u32 kNoCell = 1u << 31;

  static int corner(Site site) { return kPort.offset(kWindow.y.input(site.y, 0), kWindow.x.input(site.x, 0), 0); }

  // K's own padding has zero weights, so any addend serves it.
  static __forceinline__ void set_addends(u32* to, Cell cell, u32 inside) {
    const auto of = [&](int i) {
      return addend<Layer>(cell.channel * Layer::vector + i, kWindow.padded() ? inside : ~0u);
    };
    for (int i = 0; i < Layer::vector; i += 2) to[i / 2] = Layer::vector > 1 ? of(i) | of(i + 1) << 16 : of(i);
  }

  static constexpr Cell cell_of(int load, int t) {
    if (!kRegular) return Cell::at(4 * load + t);
    Cell cell = Cell::at(4 * load);
    (Layer::lanes_along_x ? cell.column : cell.channel) += t;
    return cell;
  }

  // Loads of the same taps share a flag.
  static constexpr int flag_of(int load) {
    if (kRegular && Layer::lanes_along_x) return load % (kWindow.y.size * Layer::run / 4);
    return kRegular && kChannelCells == Layer::run ? load / (Layer::run / 4) : load;
  }

  static constexpr bool always_readable(int load) {
    for (int t = 0; t < 4; ++t)
      if (!cell_of(load, t).real()) return false;
    return !kWindow.padded();
  }

  int corner_[2];
  u32 readable_[2][ceil_div(kLoads, 32)] = {};
  int offsets_[kRegular ? 1 : kLoads];
};
