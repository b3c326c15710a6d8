// The steps that are fixed functions. docs/ops.md bounds their errors.
#pragma once

#include "layer.cuh"

constexpr bool is_curve(Step step) { return step >= Step::kHardSwish && step <= Step::kGeluTanh; }

inline float sigmoid(float x) { return __frcp_rn(1 + expf(-x)); }

template <Step kStep>
__forceinline__ float curve(float x) {
  if constexpr (kStep == Step::kHardSwish)
    return __fmul_rn(x, __saturatef(__fadd_rn(__fmul_rn(x, 1.f / 6), 0.5f)));
  else if constexpr (kStep == Step::kSigmoid)
    return sigmoid(x);
  else if constexpr (kStep == Step::kTanh)
    return tanhf(x);
  else if constexpr (kStep == Step::kSwish)
    return __fmul_rn(x, sigmoid(x));
  else if constexpr (kStep == Step::kGelu)
    return __fmul_rn(x, __fmaf_rn(0.5f, erff(0.70710678f * x), 0.5f));
  else
    return __fmul_rn(x,
                     __fmaf_rn(0.5f, tanhf(__fmul_rn(x, __fmaf_rn(__fmul_rn(x, x), 0.035677408f, 0.79788456f))), 0.5f));
}
