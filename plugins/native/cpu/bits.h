// What the cores that count bits share.
#pragma once

#include <utility>

#include "cpu/tiling.h"

namespace bnnrt {

// Copies `count` bits from bit `first` on. It may write three bytes of zeros after them.
inline void copy_bits(const uint32_t* words, int first, int count, uint8_t* to) {
  const int shift = first % 32;
  for (words += first / 32; count > 0; count -= 32, ++words, to += 4) {
    uint32_t word = words[0] >> shift;
    if (shift && shift + count > 32) word |= words[1] << (32 - shift);
    if (count < 32) word &= (1u << count) - 1;
    std::memcpy(to, &word, sizeof word);
  }
}

// Along one axis, the outputs whose windows keep the same taps inside the image. Where its length varies, there is a
// class for each number of taps that the start and the end could take.
class Borders {
 public:
  Borders(const Slide& slide, int inputs, int outputs) {
    if (outputs == kAny) {
      const auto lost = [&](int side) {
        const bool same = slide.before == kSame || slide.after == kSame;
        return std::min<int>(slide.size, ceil_div(same ? slide.span() / 2 : side, slide.dilation));
      };
      ends_ = lost(slide.after) + 1;
      require(product({lost(slide.before) + 1, ends_}) <= kMaxClasses,
              "a window over a size that varies pads too much");
      for (int first = 0; first <= lost(slide.before); ++first)
        for (int end = 0; end < ends_; ++end) taps.emplace_back(first, slide.size - end);
    }
    for (int output = 0; output < outputs; ++output) {
      const std::pair kept(slide.tap_at(output, 0), slide.tap_at(output, inputs));
      if (taps.empty() || kept != taps.back()) taps.push_back(kept);
      classes_.push_back(taps.size() - 1);
    }
  }

  int class_of(const Slide& slide, int inputs, int output) const {
    if (!classes_.empty()) return classes_[output];
    if (const int first = slide.input(output, 0); first >= 0 && first + slide.span() <= inputs) return 0;
    return slide.tap_at(output, 0) * ends_ + slide.size - slide.tap_at(output, inputs);
  }

  std::vector<std::pair<int, int>> taps;

 private:
  static constexpr int kMaxClasses = 1024;

  std::vector<int> classes_;  // of each output
  int ends_ = 0;
};

// Both axes' classes together.
struct BorderClasses {
  explicit BorderClasses(const Layer& layer)
      : down(layer.window.y, layer.inputs[0].height, layer.height),
        along(layer.window.x, layer.inputs[0].width, layer.width) {
    require(!layer.varies || product({count(), layer.channels}) <= 1 << 26,
            "a window over a size that varies pads too much");
  }

  int64_t count() const { return down.taps.size() * along.taps.size(); }

  // Calls visit(row, class) for each of the tile's pixels.
  template <class Visit>
  void for_rows(const Layer& layer, const Tile& tile, Visit visit) const {
    const Port& input = layer.inputs[0];
    for (int line = 0, row = 0; line < tile.images * tile.height; ++line) {
      const int64_t first =
          down.class_of(layer.window.y, input.height, tile.y + line % tile.height) * along.taps.size();
      for (int x = tile.x; x < tile.x + tile.width; ++x)
        visit(row++, first + along.class_of(layer.window.x, input.width, x));
    }
  }

  Borders down, along;
};

// The taps inside the image are a rectangle, whose total four corners of a summed-area table give.
class TapSums {
 public:
  template <class Term>
  TapSums(const Window& window, Term of_tap) : width_(window.x.size + 1), table_((window.y.size + 1) * width_) {
    for (int y = 0, tap = 0; y < window.y.size; ++y)
      for (int x = 0; x < window.x.size; ++x)
        table_[(y + 1) * width_ + x + 1] = area(y, x + 1) + area(y + 1, x) - area(y, x) + of_tap(tap++);
  }

  int all() const { return table_.back(); }
  int within(std::pair<int, int> lines, std::pair<int, int> columns) const {
    return area(lines.second, columns.second) - area(lines.first, columns.second) - area(lines.second, columns.first) +
           area(lines.first, columns.first);
  }

 private:
  int area(int y, int x) const { return table_[y * width_ + x]; }

  int width_;
  std::vector<int> table_;
};

}  // namespace bnnrt
