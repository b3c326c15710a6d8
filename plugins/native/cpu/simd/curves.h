// The steps that are fixed functions, in operations that every instruction set rounds alike.
#pragma once

inline Floats clamped(Floats x, float low, float high) { return x < low ? splat(low) : x > high ? splat(high) : x; }

// e^x is power * (1 + rest). With x = n ln 2 + r, the rest is Taylor's series for e^r - 1.
struct Exponential {
  explicit Exponential(Floats x) {
    constexpr float kRounding = 0x1.8p23f + 127;  // leaves the biased n in a sum's last bits
    x = clamped(x, -88, 89);                      // where the power is zero, and infinite
    const Floats biased = x * 1.44269504f + kRounding, n = biased - kRounding;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    rest = splat(1.f / 5040);
    for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2}) rest = rest * r + term;
    rest = rest * r * r + r;
    power = Floats(Ints(biased) << 23);
  }

  Floats value() const { return power * (1 + rest); }
  Floats less_one() const { return power * rest + (power - 1); }

  Floats power, rest;
};

inline void exponentiate(float* values, int count) {
  for (int i = 0; i < count; i += kLanes) store(values + i, Exponential(load(values + i)).value());
}

inline Floats sigmoid(Floats x) { return 1 / (1 + Exponential(-x).value()); }

inline Floats hyperbolic_tangent(Floats x) {
  const Floats above = Exponential(2 * clamped(x, -10, 10)).less_one();
  return above / (above + 2);
}

// By formula 7.1.26 of Abramowitz and Stegun. As in ONNX's own formulas, both GELUs round to zero below about -5.
inline Floats gelu(Floats x) {
  const Floats z = (x < 0 ? -x : x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  Floats series = splat(1.061405429f);
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
  const Floats error_function = 1 - series * t * Exponential(-z * z).value();
  return x * (0.5f + (x < 0 ? -0.5f : 0.5f) * error_function);
}

// Not inlined, so that the other steps keep their registers.
__attribute__((noinline)) inline void apply_curve(Step step, Floats* v, int count) {
  for (Floats* x = v; x < v + count; ++x)
    *x = step == Step::kHardSwish ? *x * clamped(*x * (1.f / 6) + 0.5f, 0, 1)
         : step == Step::kSigmoid ? sigmoid(*x)
         : step == Step::kTanh    ? hyperbolic_tangent(*x)
         : step == Step::kSwish   ? *x * sigmoid(*x)
         : step == Step::kGelu ? gelu(*x)
                               : *x * (0.5f + 0.5f * hyperbolic_tangent(*x * (*x * *x * 0.035677408f + 0.79788456f)));
}
