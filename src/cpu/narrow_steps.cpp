#include "src/cpu/narrow_steps.h"

#define HWY_TARGET_INCLUDE "src/cpu/narrow_steps.cpp"
#include "src/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {
namespace {

using expr::Prim;

// Unsigned words wrap where `int` would overflow.
template <Prim kPrim, class T>
HWY_INLINE T combined(T a, T b) {
  using Word = std::uint32_t;
  const auto x = static_cast<Word>(a);  // NOLINT(bugprone-signed-char-misuse)
  const auto y = static_cast<Word>(b);  // NOLINT(bugprone-signed-char-misuse)
  switch (kPrim) {
    case Prim::add:
      return static_cast<T>(x + y);
    case Prim::sub:
      return static_cast<T>(x - y);
    case Prim::mul:
      return static_cast<T>(x * y);
    case Prim::bit_and:
      return static_cast<T>(x & y);
    case Prim::bit_or:
      return static_cast<T>(x | y);
    case Prim::bit_xor:
      return static_cast<T>(x ^ y);
    case Prim::shift_left:
      return static_cast<T>(y < 32 ? x << y : 0);
    default:
      return static_cast<T>(static_cast<std::int32_t>(x) >> std::min<Word>(y, 31));
  }
}

template <Prim kPrim, class T>
void loop(void* out, const void* a, const void* b, const void* /*c*/, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < padded(count); ++i) {
    static_cast<T*>(out)[i] =
        combined<kPrim>(static_cast<const T*>(a)[i], static_cast<const T*>(b)[i]);
  }
}

template <Prim kPrim>
void sign_loop(void* out, const void* a, const void* /*b*/, const void* /*c*/, std::int64_t count) {
  constexpr std::uint16_t kSign = 0x8000;
#pragma omp simd
  for (std::int64_t i = 0; i < padded(count); ++i) {
    const std::uint16_t bits = static_cast<const std::uint16_t*>(a)[i];
    static_cast<std::uint16_t*>(out)[i] = kPrim == Prim::neg ? bits ^ kSign : bits & ~kSign;
  }
}

template <class T, Prim... kPrims>
Loop loop_among(Prim prim) {
  Loop found = nullptr;
  ((found = prim == kPrims ? loop<kPrims, T> : found), ...);
  return found;
}

template <class T>
Loop loop_for(Prim prim) {
  return loop_among<T, Prim::add, Prim::sub, Prim::mul, Prim::bit_and, Prim::bit_or, Prim::bit_xor,
                    Prim::shift_left, Prim::shift_right>(prim);
}

Loop narrow_loop(Prim prim, DType dtype) {
  switch (dtype) {
    case f16:
    case bf16:
      return prim == Prim::neg   ? sign_loop<Prim::neg>
             : prim == Prim::abs ? sign_loop<Prim::abs>
                                 : nullptr;
    case i32:
      return loop_for<std::int32_t>(prim);
    case i16:
      return loop_for<std::int16_t>(prim);
    case i8:
      return loop_for<std::int8_t>(prim);
    case u8:
      return loop_for<std::uint8_t>(prim);
    case boolean:
      return loop_among<std::uint8_t, Prim::bit_and, Prim::bit_or, Prim::bit_xor>(prim);
    default:
      return nullptr;
  }
}

}  // namespace
}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {

Step narrow_step_for(expr::Prim prim, DType dtype) {
  return {TESSERA_BEST(narrow_loop)(prim, dtype)};
}

}  // namespace tessera::cpu
#endif
