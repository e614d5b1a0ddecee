#pragma once

#include <tessera/device.h>
#include <tessera/dtype.h>

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace tessera::expr {

// Values are computed in one of four types: f64, f32, i64 and bool.
constexpr DType compute_type(DType dtype) {
  return is_floating(dtype) ? accumulator_of(dtype) : dtype == boolean ? boolean : i64;
}

// The primitives. Unless noted, arguments have the node's own type, integers wrap, and floats
// follow IEEE 754 and the C library to within a few ULP.
// clang-format off
enum class Prim : std::uint8_t {
  load,      // The element of array `slot`, stored as `stored`.
  scalar,    // Scalar `slot`, converted to the node's type.
  constant,  // `value`, converted to the node's type.
  index,     // i64: the element's global coordinate along dimension `slot`, or for `kFlatIndex`
             // its row-major position in the global tensor.
  cast,      // Any type, converted to `stored` and widened again to the node's type. Floats round
             // to even, float to integer truncates, and anything but zero is true.
  uniform,   // Floats in [0, 1) from i64 (seed, stream, position): see `philox.h`.

  // Floats and i64.
  neg, abs, add, sub, mul,
  div,       // Integers truncate. Their division by zero gives 0 and a `Fault`.
  fmod,      // The dividend's sign. By zero: as `div`.
  pow,       // An integer to a negative power is 0, but for bases 1 and -1.
  max, min,  // NaN wins.

  // A bool from two values of any one type.
  eq, ne, lt, le,

  // i64 and bool.
  bit_and, bit_or, bit_xor,
  // i64. A count outside [0, 64) shifts everything out; right shifts keep the sign.
  shift_left, shift_right,

  select,  // (bool, if true, if false)

  // Floats.
  floor, ceil, trunc,
  round,  // Half to even.
  sqrt, exp, expm1, log, log2, log10, log1p, sin, cos, tan, asin, acos, atan, atan2, sinh, cosh,
  tanh, sigmoid, erf, erfc, lgamma, digamma,

  // Floats. Hot composites, defined once in `composites.h`. A back end may compile them from that
  // definition or call `Program::without_composites`.
  gelu_tanh, gelu_tanh_slope, gelu_erf, gelu_erf_slope,
};

// clang-format on

inline constexpr int kFlatIndex = -1;

struct Node {
  Prim prim = Prim::constant;
  DType type = f32;
  DType stored = f32;
  std::array<int, 3> args = {-1, -1, -1};  // Earlier nodes; -1 where unused.
  int slot = 0;
  Scalar value = {};
};

// A node's value, converted as by `cast` to the dtype of the array that receives it.
struct Result {
  int node = 0;
  DType stored = f32;
};

// A pointwise computation with no dead or repeated nodes. Sizes, strides and scalars are not part
// of it. Arrays and scalars that it does not read may still be fed to it.
class Program {
 public:
  Program(std::vector<Node> nodes, std::vector<Result> results);

  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Result>& results() const { return results_; }
  // Equal for equal programs, on every rank.
  std::uint64_t hash() const { return hash_; }
  bool loads(int slot) const;

  std::shared_ptr<const Program> without_composites() const;

  // A device's own form of this program, made on first use. Each device keeps one type here.
  template <class Lowered>
  const Lowered& lowered(Device device) const {
    Cached& cached = lowered_[static_cast<int>(device)];
    std::call_once(cached.once, [&] { cached.form = std::make_shared<Lowered>(*this); });
    return *static_cast<const Lowered*>(cached.form.get());
  }

 private:
  struct Cached {
    std::once_flag once;
    std::shared_ptr<const void> form;
  };

  std::vector<Node> nodes_;
  std::vector<Result> results_;
  std::uint64_t hash_ = 0;
  mutable std::array<Cached, 2> lowered_;
};

}  // namespace tessera::expr
