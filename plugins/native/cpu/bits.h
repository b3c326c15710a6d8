// What the cores that count bits share.
#pragma once

#include <utility>

#include "cpu/kernels.h"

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

// Along one axis, the outputs whose windows keep the same taps inside the image.
struct Borders {
  Borders(const Slide& slide, int inputs, int outputs) {
    for (int output = 0; output < outputs; ++output) {
      const std::pair kept(slide.tap_at(output, 0), slide.tap_at(output, inputs));
      if (taps.empty() || kept != taps.back()) taps.push_back(kept);
      class_of.push_back(taps.size() - 1);
    }
  }

  std::vector<std::pair<int, int>> taps;
  std::vector<int> class_of;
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
