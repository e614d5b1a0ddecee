#pragma once

#include <tessera/text.h>

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

namespace tessera {

/// The type of a tensor's elements. Write `ts::f32`, `ts::boolean` and so on.
enum class DType : std::uint8_t { f64, f32, f16, bf16, i64, i32, i16, i8, u8, boolean };

inline constexpr DType f64 = DType::f64, f32 = DType::f32, f16 = DType::f16, bf16 = DType::bf16;
inline constexpr DType i64 = DType::i64, i32 = DType::i32, i16 = DType::i16, i8 = DType::i8;
inline constexpr DType u8 = DType::u8, boolean = DType::boolean;

/// Every dtype.
inline constexpr DType kDTypes[] = {f64, f32, f16, bf16, i64, i32, i16, i8, u8, boolean};

/// Bytes in one element.
constexpr std::int64_t size_of(DType dtype) {
  // A hexadecimal digit for each, f64 last. A table would be rebuilt on the stack at every call.
  return 0x111248'2248 >> 4 * static_cast<int>(dtype) & 0xF;
}

/// Whether it is f64, f32, f16 or bf16.
constexpr bool is_floating(DType dtype) { return dtype <= bf16; }

/// The dtype that arithmetic on `dtype` runs in: f32 for 16-bit floats, else itself.
constexpr DType accumulator_of(DType dtype) { return dtype == f16 || dtype == bf16 ? f32 : dtype; }

/// The dtype of an op on two tensors that both have dimensions, as in PyTorch.
DType promote(DType a, DType b);

/// `f32`, `bool` and so on.
std::string to_string(DType dtype);

/// The inverse of `to_string`. Throws, naming the nearest dtype, on any other text.
DType parse_dtype(std::string_view text);

/// A C++ type that has a dtype.
template <class T>
concept Element = std::same_as<T, float> || std::same_as<T, double> || std::same_as<T, bool> ||
    std::same_as<T, std::uint8_t> || std::signed_integral<T>;

/// The dtype that stores a `T`.
template <Element T>
constexpr DType dtype_of() {
  if constexpr (std::floating_point<T>) return sizeof(T) == 8 ? f64 : f32;
  if constexpr (std::same_as<T, bool>) return boolean;
  if constexpr (std::same_as<T, std::uint8_t>) return u8;
  return sizeof(T) == 8 ? i64 : sizeof(T) == 4 ? i32 : sizeof(T) == 2 ? i16 : i8;
}

/// A number that remembers whether it was written as a bool, an integer or a float, since
/// `true`, `2` and `2.0` promote differently.
class Scalar {
 public:
  constexpr Scalar() = default;
  template <class T>
  requires std::is_arithmetic_v<T>
  constexpr Scalar(T value)
      : real_(static_cast<double>(value)),
        integer_(std::floating_point<T> ? 0 : static_cast<std::int64_t>(value)),
        dtype_(std::floating_point<T>  ? f64
               : std::same_as<T, bool> ? boolean
                                       : i64) {}

  /// f64, i64 or bool.
  constexpr DType dtype() const { return dtype_; }

  /// The value, converted as by `static_cast`.
  template <class T>
  constexpr T as() const {
    return dtype_ == f64 ? static_cast<T>(real_) : static_cast<T>(integer_);
  }

  bool operator==(const Scalar&) const = default;

 private:
  double real_ = 0;
  std::int64_t integer_ = 0;
  DType dtype_ = i64;
};

/// `true`, `2` or `2.0`.
std::string to_string(const Scalar& scalar);

}  // namespace tessera

TESSERA_PRINTS_AS_TEXT(tessera::DType);
TESSERA_PRINTS_AS_TEXT(tessera::Scalar);
