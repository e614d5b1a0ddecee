#pragma once

#include "src/cpu/strips.h"
#include "src/expr/program.h"

namespace tessera::cpu {

// A primitive on bools, 16-bit floats or integers narrower than i64, in lanes of their own width.
// It gives what the step on their compute type gives, once that is narrowed, or else has no loop.
Step narrow_step_for(expr::Prim prim, DType dtype);

}  // namespace tessera::cpu
