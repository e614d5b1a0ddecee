#pragma once

#include "src/cpu/strips.h"
#include "src/expr/program.h"

// The primitives of pointwise programs.
namespace tessera::cpu {

// `type` is that of the values compared or selected, or else the result's. It has no loop where
// `prim` is not defined on that type, and for those that only read or convert.
Step step_for(expr::Prim prim, DType type);

// With one rounding, where the processor can: a b + c, a b - c and c - a b. Floats only.
enum class Fused : std::uint8_t { product_plus, product_minus, minus_product };
Step step_for(Fused fused, DType type);

}  // namespace tessera::cpu
