#pragma once

#include "src/expr/expr.h"

// Parts of reductions' gradients, for their ops and for the groups that they end.
namespace tessera::expr {

// Whether a value is one of those that share an extreme's gradient.
inline Expr reaches(Expr value, Expr extreme) { return (value == extreme) | isnan(value); }

// `gradient` times sign(x) (|x| / norm)^(order - 1), a ratio that cannot overflow, and 0 at the
// kinks. The order is finite and not 0; for order 1 the norm is not read.
inline Expr through_norm(Expr gradient, Expr x, Expr norm, double order) {
  const Expr signed_gradient = where(x < 0, -gradient, gradient);
  if (order == 1) return where(x == 0, 0, signed_gradient);
  if (order == 2) return where(norm == 0, 0, x / norm * gradient);
  return where((x == 0) | (norm == 0), 0, pow(abs(x) / norm, order - 1) * signed_gradient);
}

}  // namespace tessera::expr
