#pragma once

#include <numbers>

// The hot composites. `V` is an expression or a SIMD vector: any type with arithmetic that takes
// doubles on either side, and `exp`, `sigmoid` and `erf` found by argument-dependent lookup.
// They are always inlined, so that they compile for the instruction set of their caller.
namespace tessera::expr::composites {

// (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
inline constexpr double kGeluLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
inline constexpr double kGeluCubic = 0.044715 * kGeluLinear;

template <class V>
[[gnu::always_inline]] inline V gelu_tanh(const V& x) {
  return x * sigmoid(x * (x * x * kGeluCubic + kGeluLinear));
}

// `gate` is what GELU multiplies `x` by.
template <class V>
[[gnu::always_inline]] inline V gelu_tanh_slope_with(const V& x, const V& gate) {
  return gate + gate * (1.0 - gate) * x * (x * x * (3 * kGeluCubic) + kGeluLinear);
}

template <class V>
[[gnu::always_inline]] inline V gelu_tanh_slope(const V& x) {
  return gelu_tanh_slope_with(x, sigmoid(x * (x * x * kGeluCubic + kGeluLinear)));
}

template <class V>
[[gnu::always_inline]] inline V normal_cdf(const V& x) {
  return erf(x * (1 / std::numbers::sqrt2)) * 0.5 + 0.5;
}

template <class V>
[[gnu::always_inline]] inline V gelu_erf(const V& x) {
  return x * normal_cdf(x);
}

template <class V>
[[gnu::always_inline]] inline V gelu_erf_slope_with(const V& x, const V& gate) {
  return gate + x * exp(x * x * -0.5) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
}

template <class V>
[[gnu::always_inline]] inline V gelu_erf_slope(const V& x) {
  return gelu_erf_slope_with(x, normal_cdf(x));
}

}  // namespace tessera::expr::composites
