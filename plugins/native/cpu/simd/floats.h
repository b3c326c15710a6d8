// Float products and pools, with channels across the lanes. The instruction set gives kFloatVectors, the width of a
// panel, and add_exact(a, b, sum), for a product that needs no rounding and so may be fused.
#pragma once

constexpr int kFloatRows = 6, kFloatPanel = kFloatVectors * kLanes;

// No patch is gathered: each element is broadcast from where it lies in the image.
template <int Vectors, bool Exact>
void multiply_rows(const Windows<float>& windows, int row, const float* panel, Rows<float> sums) {
  Floats sum[kFloatRows][Vectors] = {};
  const float* origin[kFloatRows];
  BNNRT_UNROLL
  for (int r = 0; r < kFloatRows; ++r) origin[r] = windows.image + windows.origins[row + r];
  for (int line = 0; line < windows.line_count; ++line)
    for (int64_t k = windows.lines[line], end = k + windows.length; k < end; ++k, panel += kFloatPanel) {
      BNNRT_UNROLL
      for (int r = 0; r < kFloatRows; ++r) {
        const Floats x = splat(origin[r][k]);
        BNNRT_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Floats w = load(panel + v * kLanes);
          sum[r][v] = Exact ? add_exact(x, w, sum[r][v]) : sum[r][v] + x * w;
        }
      }
    }
  BNNRT_UNROLL
  for (int r = 0; r < kFloatRows; ++r) {
    BNNRT_UNROLL
    for (int v = 0; v < Vectors; ++v) store(sums[row + r] + v * kLanes, sum[r][v]);
  }
}

inline void multiply(const Windows<float>& windows, const float* filters, bool signs, Columns columns,
                     Rows<float> sums) {
  for (int column = columns.first; column < columns.last; column += kFloatPanel)
    with_constant<kFloatVectors>(ceil_div(columns.last - column, kLanes), [&](auto vectors) {
      const auto rows = signs ? multiply_rows<vectors(), true> : multiply_rows<vectors(), false>;
      for (int row = 0; row < windows.rows; row += kFloatRows)
        rows(windows, row, filters + int64_t(column) * windows.depth(), sums.from(column));
    });
}

// Folds each channel's taps by fold(v, x, tap, channel), with a few rows at a time to hide its latency.
template <int Count, class Fold>
void fold_rows(const Windows<float> windows, int row, float start, Rows<float> to, Fold fold) {
  for (int c = 0; c < windows.length; c += kLanes) {
    Floats v[Count];
    BNNRT_UNROLL
    for (Floats& own : v) own = splat(start);
    for (int tap = 0; tap < windows.line_count; ++tap) {
      const float* seen = windows.image + windows.lines[tap] + c;
      BNNRT_UNROLL
      for (int r = 0; r < Count; ++r) fold(v[r], load(seen + windows.origins[row + r]), tap, c);
    }
    BNNRT_UNROLL
    for (int r = 0; r < Count; ++r) store(to[row + r] + c, v[r]);
  }
}

template <class Fold>
void fold_taps(const Windows<float>& windows, float start, Rows<float> to, Fold fold) {
  for (int row = 0; row < windows.rows; row += 4)
    with_constant<4>(windows.rows - row, [&](auto count) { fold_rows<count()>(windows, row, start, to, fold); });
}

inline void multiply_depthwise(const Windows<float>& windows, Rows<const float> taps, Rows<float> sums) {
  fold_taps(windows, 0, sums, [=](Floats& v, Floats x, int tap, int c) { v = add_exact(x, load(taps[tap] + c), v); });
}

inline void pool(const Windows<float>& windows, Reduce reduce, Rows<float> pooled) {
  if (reduce != Reduce::kMax) return fold_taps(windows, 0, pooled, [&](Floats& v, Floats x, int, int) { v += x; });
  // A comparison that holds is all ones, which is a NaN.
  fold_taps(windows, -std::numeric_limits<float>::infinity(), pooled,
            [&](Floats& v, Floats x, int, int) { v = Floats(Ints(x > v ? x : v) | (x != x)); });
}
