#pragma once

#include "src/expr/expr.h"

namespace tessera::expr {

// Reverse-mode differentiation within `graph`. Given the gradient of `result`, it returns that of
// each of `inputs`, which is the number 0 where `result` does not depend on it. At a kink it
// follows PyTorch: `abs` has slope 0, and equal arguments of `max` or `min` get half each.
Exprs differentiate(Graph& graph, Expr result, Expr gradient, const Exprs& inputs);

}  // namespace tessera::expr
