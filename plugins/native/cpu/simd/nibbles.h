// Binary products for AVX2, which has no vector popcount. A byte shuffle is a lookup in a table of 16, so it can do the
// XOR as well as the count. Each lane holds a nibble of one channel's filter, and the image chooses the table: for the
// nibbles a and b of two rows, entry w is pop(a ^ w) + 16 pop(b ^ w). Three such entries add without a carry between
// their halves. That makes 768 products in eight instructions, where XOR and a count by nibbles make 256 in seven.
#pragma once

using Bytes = uint8_t __attribute__((vector_size(32)));
using Shorts = uint16_t __attribute__((vector_size(32)));

constexpr int kRun = 21;  // triples of nibbles, whose count a byte holds
constexpr int kNibbleVectors = kColumnUnit / 32;

struct PairTables {
  alignas(64) uint8_t entries[256 * 16];
};

constexpr PairTables kPairTables = [] {
  PairTables tables{};
  for (int i = 0; i < 256 * 16; ++i)
    tables.entries[i] = __builtin_popcount((i >> 4 ^ i) & 15) + 16 * __builtin_popcount((i >> 8 ^ i) & 15);
  return tables;
}();

inline int triples_of(int depth) { return ceil_div(2 * depth, 3); }

// As [panel][nibble][vector][lane], where byte b of the 32-bit lane l is channel 8 b + l. What pads the depth has its
// high bit set, for which a shuffle gives zero.
inline Buffer<uint8_t> arrange(const uint8_t* filters, int channels, int depth) {
  const int64_t nibbles = 3 * triples_of(depth), columns = round_up(channels, 32);
  Buffer<uint8_t> panels(columns * nibbles, 0x80);
  for (int c = 0; c < channels; ++c, filters += depth) {
    const int64_t first = c / kColumnUnit * kColumnUnit, width = std::min<int64_t>(kColumnUnit, columns - first);
    uint8_t* lane = &panels[first * nibbles + (c - first) / 32 * 32 + c % 8 * 4 + c % 32 / 8];
    for (int k = 0; k < 2 * depth; ++k) lane[k * width] = filters[k / 2] >> k % 2 * 4 & 15;
  }
  return panels;
}

// For each nibble of two rows, where their table is.
inline void choose_tables(const Windows<uint8_t>& windows, int row, uint16_t* tables) {
  for (int line = 0; line < windows.line_count; ++line, tables += 2 * windows.length)
    for (int k = 0; k < windows.length; k += 16) {
      const uint8_t* seen = windows.image + windows.lines[line] + k;
      const auto a = Shorts(_mm256_cvtepu8_epi16(load_as<__m128i>(seen + windows.origins[row])));
      const auto b = Shorts(_mm256_cvtepu8_epi16(load_as<__m128i>(seen + windows.origins[row + 1])));
      const Shorts low = (a << 4 & 0xF0) | (b << 8 & 0xF00), high = (a & 0xF0) | (b << 4 & 0xF00);
      const __m256i even = _mm256_unpacklo_epi16(__m256i(low), __m256i(high));
      const __m256i odd = _mm256_unpackhi_epi16(__m256i(low), __m256i(high));
      _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(tables + 2 * k + 16), reinterpret_cast<__m128i*>(tables + 2 * k),
                           even);
      _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(tables + 2 * k + 24),
                           reinterpret_cast<__m128i*>(tables + 2 * k + 8), odd);
    }
}

template <bool First>
void widen(Bytes bytes, int32_t* counts) {
  BNNRT_UNROLL
  for (int b = 0; b < 4; ++b) {
    const Ints own = Ints(_mm256_shuffle_epi8(__m256i(bytes), __m256i(Ints{0, 4, 8, 12, 0, 4, 8, 12} + (b - 256))));
    store(counts + 8 * b, First ? own : own + load(counts + 8 * b));
  }
}

// The halves of an entry are not masked apart. With A and B the two rows' counts, `whole` sums A + 16 B in each byte,
// and `shifted` sums B, plus 16 times the next byte's A in the even ones. Modulo 256 those give A and then B.
template <int Vectors, bool First>
void count_run(const uint16_t* tables, const uint8_t* filters, int triples, Rows<int32_t> counts) {
  Bytes whole[Vectors] = {}, shifted[Vectors] = {};
  for (const uint16_t* end = tables + 3 * triples; tables < end; tables += 3, filters += 96 * Vectors) {
    __m256i table[3];
    BNNRT_UNROLL
    for (int i = 0; i < 3; ++i)
      table[i] = _mm256_broadcastsi128_si256(load_as<__m128i>(kPairTables.entries + tables[i]));
    BNNRT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const auto entry = [&](int i) {
        return Bytes(_mm256_shuffle_epi8(table[i], load_as<__m256i>(filters + 32 * (i * Vectors + v))));
      };
      const Bytes triple = entry(0) + entry(1) + entry(2);
      whole[v] += triple;
      shifted[v] += Bytes(Shorts(triple) >> 4);
    }
  }
  BNNRT_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Bytes a = whole[v] - Bytes(Shorts(shifted[v]) << 4 & 0xF0F0), b = shifted[v] - Bytes(Shorts(a) >> 4 & 0xF0);
    widen<First>(a, counts[0] + 32 * v);
    widen<First>(b, counts[1] + 32 * v);
  }
}

// A run's filters stay in the L1 cache while every pair of rows passes them.
inline void count(const Windows<uint8_t>& given, const uint8_t* filters, Columns columns, Rows<int32_t> counts,
                  Scratch<uint8_t>& scratch) {
  const Windows<uint8_t> windows = given;  // a copy, which no store of bytes can change
  const int pairs = ceil_div(windows.rows, 2), triples = triples_of(windows.depth());
  const Rows<uint16_t> tables{reinterpret_cast<uint16_t*>(scratch.take(int64_t(6) * pairs * triples)), 3 * triples};
  for (int pair = 0; pair < pairs; ++pair) choose_tables(windows, 2 * pair, tables[pair]);
  for (int64_t column = columns.first; column < columns.last; column += kColumnUnit)
    with_constant<kNibbleVectors>(ceil_div(columns.last - column, 32), [&](auto vectors) {
      const auto run = [&](int64_t start, auto first) {
        const uint8_t* own = filters + 3 * (column * triples + 32 * vectors() * start);
        for (int pair = 0; pair < pairs; ++pair)
          count_run<vectors(), first()>(tables[pair] + 3 * start, own, std::min<int>(kRun, triples - start),
                                        {counts[2 * pair] + column, counts.stride});
      };
      run(0, std::true_type());
      for (int start = kRun; start < triples; start += kRun) run(start, std::false_type());
    });
}
