// A softmax along one line, which a quad shares: lane t has every fourth run of 32 pixels, from the t-th on. It sees
// them once for the largest and once for the sum. Every kernel adds in this order, so all give the same bits.
#pragma once

#include "layer.cuh"

// With Reduce::kMax it divides by the largest term instead of the sum.
template <Reduce kReduce>
class LineTotals {
 public:
  static constexpr bool kSums = kReduce != Reduce::kMax;

  void compare(float x) { top_ = larger(top_, x); }
  void share_largest() {
    for (int distance = 1; distance < 4; distance *= 2) compare(__shfl_xor_sync(kWholeWarp, top_, distance));
    if constexpr (!kSums) total_ = power(top_);  // one, or NaN if any term is
  }

  void add(float x) { total_ = __fadd_rn(total_, power(x)); }
  void share_sum() {
    for (int distance = 1; distance < 4; distance *= 2) total_ += __shfl_xor_sync(kWholeWarp, total_, distance);
    total_ = __frcp_rn(total_);
  }

  float share_of(float x) const { return __fmul_rn(power(x), total_); }

 private:
  float power(float x) const { return expf(__fsub_rn(x, top_)); }

  float top_ = __uint_as_float(0xFF800000), total_ = 0;
};
