// From the counts of several pairs of planes to a row's sums.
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
