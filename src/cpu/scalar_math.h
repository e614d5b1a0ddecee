#pragma once

#include <cstdint>

// The primitives of `expr::Prim` that have no vector form.
namespace tessera::cpu::scalar {

std::int64_t divide(std::int64_t a, std::int64_t b);
std::int64_t fmod(std::int64_t a, std::int64_t b);
std::int64_t pow(std::int64_t base, std::int64_t exponent);
double digamma(double x);

inline std::int64_t multiply(std::int64_t a, std::int64_t b) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
}

inline std::int64_t shift_left(std::int64_t a, std::int64_t count) {
  return static_cast<std::uint64_t>(count) < 64 ? a << count : 0;
}

inline std::int64_t shift_right(std::int64_t a, std::int64_t count) {
  return a >> (static_cast<std::uint64_t>(count) < 64 ? count : 63);
}

}  // namespace tessera::cpu::scalar
