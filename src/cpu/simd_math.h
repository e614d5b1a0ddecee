// Functions of `Vec<float>` and `Vec<double>`, good to a few ULP over the whole range, with NaN,
// infinities and denormals as in the C library. Include it as `simd.h` describes.

#include "src/cpu/simd.h"

// A guard that opens again for each instruction set.
#if defined(TESSERA_CPU_SIMD_MATH_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_CPU_SIMD_MATH_H
#undef TESSERA_CPU_SIMD_MATH_H
#else
#define TESSERA_CPU_SIMD_MATH_H
#endif

// TESSERA_SLEEF(name, T, ulp) defines `name(Vec<T>)`, and TESSERA_SLEEF2 its two-argument kin.
// `sleef.h` hides a target's functions unless the whole file is built for it, so they are declared
// here. Portable code calls the C library.
#undef TESSERA_SLEEF
#undef TESSERA_SLEEF2
#undef TESSERA_SLEEF_float
#undef TESSERA_SLEEF_double
#undef TESSERA_SLEEF_LOADS
#undef TESSERA_CALL
#if HWY_TARGET == HWY_SCALAR
#define TESSERA_SLEEF(name, T, ulp) \
  HWY_INLINE Vec<T> name(Vec<T> x) { return splat(std::name(hn::GetLane(x))); }
#define TESSERA_SLEEF2(name, T, ulp)                         \
  HWY_INLINE Vec<T> name(Vec<T> x, Vec<T> y) {               \
    return splat(std::name(hn::GetLane(x), hn::GetLane(y))); \
  }
#else
#if HWY_TARGET == HWY_AVX3
#define TESSERA_SLEEF_float(name, ulp) Sleef_##name##f16_##ulp##avx512f
#define TESSERA_SLEEF_double(name, ulp) Sleef_##name##d8_##ulp##avx512f
#define TESSERA_SLEEF_LOADS "vmovups (%rsi), %zmm0; vmovups (%rdx), %zmm1;"
#else
#define TESSERA_SLEEF_float(name, ulp) Sleef_##name##f8_##ulp##avx2
#define TESSERA_SLEEF_double(name, ulp) Sleef_##name##d4_##ulp##avx2
#define TESSERA_SLEEF_LOADS "vmovups (%rsi), %ymm0; vmovups (%rdx), %ymm1;"
#endif
#define TESSERA_SLEEF(name, T, ulp)                                                     \
  extern "C" decltype(Vec<T>::raw) TESSERA_SLEEF_##T(name, ulp)(decltype(Vec<T>::raw)); \
  HWY_INLINE Vec<T> name(Vec<T> x) { return {TESSERA_CALL(TESSERA_SLEEF_##T(name, ulp), x.raw)}; }
#define TESSERA_SLEEF2(name, T, ulp)                                                    \
  extern "C" decltype(Vec<T>::raw) TESSERA_SLEEF_##T(name, ulp)(decltype(Vec<T>::raw),  \
                                                                decltype(Vec<T>::raw)); \
  HWY_INLINE Vec<T> name(Vec<T> x, Vec<T> y) {                                          \
    return {TESSERA_CALL(TESSERA_SLEEF_##T(name, ulp), x.raw, y.raw)};                  \
  }
#endif

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR && defined(__clang__)
// Clang passes wide vectors on the stack unless the whole file is built for them, while SLEEF takes
// them in registers.
template <class Raw, class Function>
[[gnu::naked]] Raw load_and_jump(Function* /*function*/, const Raw* /*x*/, const Raw* /*y*/) {
  asm(TESSERA_SLEEF_LOADS "jmp *%rdi");
}

template <class Function, class Raw>
HWY_INLINE Raw call_in_registers(Function* function, Raw x, Raw y = Raw()) {
  return load_and_jump(function, &x, &y);
}
#define TESSERA_CALL call_in_registers
#else
#define TESSERA_CALL(function, ...) function(__VA_ARGS__)
#endif

// c0 + c1 x + c2 x^2 + ... The coefficients in this file are minimax fits of the relative error.
template <class... Rest>
HWY_INLINE Vec<float> polynomial(Vec<float> x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(c0));
  }
}

// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
inline constexpr float kLn2High = 0.693359375F;
inline constexpr float kLn2Low = -2.12194440e-4F;

// x as `exponent` ln 2 + `rest`, where `rest` is at most half of ln 2 in magnitude.
struct Octave {
  HWY_INLINE explicit Octave(Vec<float> x) {
    const auto rounder = splat(0x1.8p23F);  // Adding it pushes the fraction out of the mantissa.
    const auto shifted = hn::MulAdd(x, splat(1.44269504F), rounder);
    exponent = shifted - rounder;
    whole_exponent = bits_as<std::int32_t>(shifted) - bits_as<std::int32_t>(rounder);
    rest = hn::NegMulAdd(exponent, splat(kLn2Low), hn::NegMulAdd(exponent, splat(kLn2High), x));
  }

  Vec<float> exponent;
  Vec<std::int32_t> whole_exponent;
  Vec<float> rest;
};

// For exponents from -126 to 127.
HWY_INLINE Vec<float> power_of_two(Vec<std::int32_t> exponent) {
  return bits_as<float>(hn::ShiftLeft<23>(exponent + splat(127)));
}

// `exp` without its guard against overflow, for x that is NaN or at most 89.
HWY_INLINE Vec<float> exp_bounded(Vec<float> x) {
  const Octave octave(x);
  const auto mantissa = polynomial(octave.rest, 1.0F, 0.999999702F, 0.499991477F, 0.166676387F,
                                   0.0418982357F, 0.00829025079F);
  const auto lowest = splat(-104.0F);
#if HWY_TARGET == HWY_AVX3
  const __mmask16 is_nonzero = _mm512_cmp_ps_mask(x.raw, lowest.raw, _CMP_NLT_UQ);
  return {_mm512_maskz_scalef_ps(is_nonzero, mantissa.raw, octave.exponent.raw)};
#else
  // Two steps reach the denormals and infinity.
  const auto half = hn::ShiftRight<1>(octave.whole_exponent);
  const auto scaled = hn::IfThenZeroElse(x < lowest, mantissa * power_of_two(half));
  return scaled * power_of_two(hn::IfThenZeroElse(hn::RebindMask(Tag<std::int32_t>(), x < lowest),
                                                  octave.whole_exponent - half));
#endif
}

HWY_INLINE Vec<float> exp(Vec<float> x) { return exp_bounded(min_or_second(splat(89.0F), x)); }

HWY_INLINE Vec<float> log(Vec<float> x) {
  const auto is_denormal = x < splat(std::numeric_limits<float>::min());
  const auto bits = bits_as<std::int32_t>(hn::IfThenElse(is_denormal, x * splat(0x1p23F), x));
  // x is (1 + f) 2^exponent, with f between -1/3 and 1/3.
  const auto whole = hn::ShiftRight<23>(bits - bits_as<std::int32_t>(splat(2.0F / 3)));
  const auto f = bits_as<float>(bits - hn::ShiftLeft<23>(whole)) - splat(1.0F);
  const auto exponent =
      hn::ConvertTo(Tag<float>(), whole) - hn::IfThenElseZero(is_denormal, splat(23.0F));
  const auto curve = polynomial(f, -0.499999374F, 0.333331972F, -0.250078201F, 0.200111538F,
                                -0.164159194F, 0.139960289F, -0.153887376F, 0.14025332F);
  const auto result = hn::MulAdd(exponent, splat(0.693147181F), hn::MulAdd(curve, f * f, f));

  const auto zero = splat(0.0F);
  const auto infinity = splat(std::numeric_limits<float>::infinity());
  const auto outside = hn::IfThenElse(x == zero, hn::Neg(infinity), hn::NaN(Tag<float>()));
  return hn::IfThenElse(x > zero, hn::IfThenElse(x == infinity, x, result), outside);
}

// With e = exp(2|x|) - 1, formed without cancelling, the magnitude is e / (e + 2).
HWY_INLINE Vec<float> tanh(Vec<float> x) {
  const Octave octave(min_or_second(splat(20.0F), hn::Abs(x + x)));
  const auto curve = polynomial(octave.rest, 0.49999997F, 0.166665435F, 0.0416672006F,
                                0.00836655777F, 0.00138825038F);
  const auto scale = power_of_two(octave.whole_exponent);
  const auto e = hn::MulAdd(hn::MulAdd(curve, octave.rest * octave.rest, octave.rest), scale,
                            scale - splat(1.0F));
  return hn::CopySign(e / (e + splat(2.0F)), x);
}

HWY_INLINE Vec<float> erf(Vec<float> x) {
  const auto one = splat(1.0F);
  const auto magnitude = min_or_second(splat(4.0F), hn::Abs(x));
  const auto slope = polynomial(magnitude * magnitude, 0.128379121F, -0.37612325F, 0.112801798F,
                                -0.0267113093F, 0.00491754804F, -0.000563140959F);
  const auto log_of_tail =
      polynomial(magnitude - one, -1.84960556F, -2.63896585F, -0.84313333F, -0.0414314531F,
                 0.00975896791F, -0.00171913428F, 0.000155246773F);
  return hn::CopySign(hn::IfThenElse(magnitude < one, hn::MulAdd(magnitude, slope, magnitude),
                                     one - exp_bounded(log_of_tail)),
                      x);
}

TESSERA_SLEEF(exp, double, u10)
TESSERA_SLEEF(log, double, u10)
TESSERA_SLEEF(tanh, double, u10)
TESSERA_SLEEF(erf, double, u10)

HWY_INLINE Vec<double> exp_bounded(Vec<double> x) { return exp(x); }

template <class V>
HWY_INLINE V sigmoid(V x) {
  const V one = splat<Lane<V>>(1);
  const V small = exp_bounded(hn::Or(x, hn::SignBit(Tag<Lane<V>>())));
  return hn::IfThenElse(x < splat<Lane<V>>(0), small, one) / (one + small);
}

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
