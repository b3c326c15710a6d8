// Sums of values that have several planes.
#pragma once

inline void combine(const PlaneCounts& given, const PlaneCounts::Row& own) {
  const PlaneCounts counts = given;  // copies, which no store of sums can change
  const PlaneCounts::Row row = own;
  for (int c = counts.columns.first; c < counts.columns.last; c += kLanes) {
    Ints total = load(row.bases + c);
    for (int pair = 0; pair < counts.pairs; ++pair)
      total -= load(row.counts + pair * counts.apart + c) << counts.exponents[pair];
    const Floats products = __builtin_convertvector((total * counts.gain + row.middle) >> 1, Floats);
    store(row.sums + c, products - load(row.zero_points + c) * row.inputs + load(row.offsets + c));
  }
}

inline void dot(const Trits* one, Rows<const Trits> others, int words, int count, Rows<float> sums) {
  for (int row = 0; row < count; ++row) {
    int sum = 0;
    for (int word = 0; word < words; ++word) {
      const Trits a = one[word], b = others[row][word];
      const uint64_t both = a.nonzero & b.nonzero;
      sum += __builtin_popcountll(both) - 2 * __builtin_popcountll(both & (a.negative ^ b.negative));
    }
    *sums[row] = sum;
  }
}
