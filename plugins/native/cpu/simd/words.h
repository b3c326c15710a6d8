// Binary products a word at a time, with a channel in each 32-bit lane. The instruction set gives
// count_rows(patches, panel, words, counts), for kWordRows rows and a panel of [words][32] filters.
#pragma once

inline Buffer<uint8_t> arrange(const uint8_t* filters, int channels, int depth) {
  const int64_t words = ceil_div(depth, 4);
  Buffer<uint8_t> panels(round_up(channels, 32) * words * 4);
  for (int64_t c = 0; c < channels; ++c)
    for (int k = 0; k < depth; ++k) panels[((c / 32 * words + k / 4) * 32 + c % 32) * 4 + k % 4] = *filters++;
  return panels;
}

inline void count(const Windows<uint8_t>& given, const uint8_t* filters, Columns columns, Rows<int32_t> counts,
                  Scratch<uint8_t>& scratch) {
  const Windows<uint8_t> windows = given;  // a copy, which no store of bytes can change
  const int rows = round_up(windows.rows, kWordRows), words = ceil_div(windows.depth(), 4);
  const Rows<uint8_t> patches{scratch.take(4 * int64_t(rows) * words), 4 * words};
  for (int row = 0; row < rows; ++row) {
    uint8_t* patch = patches[row];
    for (int line = 0; line < windows.line_count; ++line, patch += windows.length) {
      const uint8_t* seen = windows.image + windows.origins[row] + windows.lines[line];
      for (int k = 0; k < windows.length; k += sizeof(Ints)) store(patch + k, load_as<Ints>(seen + k));
    }
    store(patch, uint32_t(0));
  }
  for (int64_t column = columns.first; column < columns.last; column += 32)
    for (int row = 0; row < rows; row += kWordRows)
      count_rows({patches[row], patches.stride}, filters + 4 * column * words, words,
                 {counts[row] + column, counts.stride});
}
