#include "src/array/norm.h"

#include <cmath>
#include <limits>

#include "src/array/elementwise.h"

namespace tessera {
namespace {

using expr::Expr;
using expr::Exprs;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Exprs magnitude(const Exprs& in) { return {abs(in[0])}; }

// An extreme of 0, infinity or NaN decides the norm by itself, and needs no scaling.
Expr scale_from(Expr extreme) { return where((extreme > 0) & (extreme < kInfinity), extreme, 1); }

// The square of any f32 fits an f64, so one pass does.
void wide_two_norm(const Array& out, const Array& in) {
  const Array squares(out.shape(), f64, out.device());
  evaluate_reduced(squares, Reduce::sum, {&in}, {}, f64,
                   [](const Exprs& x) -> Exprs { return {x[0] * x[0]}; });
  evaluate({&out}, {&squares}, {}, f64, [](const Exprs& x) -> Exprs { return {sqrt(x[0])}; });
}

// Dividing by the element that counts the most brings every power to at most 1.
void scaled_norm(const Array& out, const Array& in, double order, DType compute) {
  const Array extremes(out.shape(), compute, out.device());
  evaluate_reduced(extremes, order > 0 ? Reduce::max : Reduce::min, {&in}, {}, compute, magnitude);

  const Formula square = [](const Exprs& x) -> Exprs {
    const Expr ratio = x[0] / scale_from(x[1]);
    return {ratio * ratio};
  };
  const Formula power = [](const Exprs& x) -> Exprs {
    return {pow(abs(x[0]) / scale_from(x[1]), x[2])};
  };
  const Array sums(out.shape(), f64, out.device());
  // Near order 0, even a ratio too small for f32 counts, and the root magnifies every error.
  evaluate_reduced(sums, Reduce::sum, {&in, &extremes}, {order},
                   std::abs(order) < 0.5 ? f64 : compute, order == 2 ? square : power);
  evaluate({&out}, {&sums, &extremes}, {1 / order}, f64, [](const Exprs& x) -> Exprs {
    return {where(x[2] == 0.5, sqrt(x[0]), pow(x[0], x[2])) * scale_from(x[1])};
  });
}

}  // namespace

void norm_into(const Array& out, const Array& in, double order) {
  const DType compute = accumulator_of(promote(in.dtype(), out.dtype()));
  if (in.numel() == 0) {
    fill(out, order < 0 ? kInfinity : 0.0);
  } else if (order == 0) {
    evaluate_reduced(out, Reduce::sum, {&in}, {}, compute,
                     [](const Exprs& x) -> Exprs { return {x[0] != 0}; });
  } else if (order == 1 || std::isinf(order)) {
    const Reduce reduce = order == 1 ? Reduce::sum : order > 0 ? Reduce::max : Reduce::min;
    evaluate_reduced(out, reduce, {&in}, {}, compute, magnitude);
  } else if (order == 2 && in.dtype() != f64) {
    wide_two_norm(out, in);
  } else {
    scaled_norm(out, in, order, compute);
  }
}

}  // namespace tessera
