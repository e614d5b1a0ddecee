#pragma once

#include "src/cpu/strips.h"
#include "src/expr/program.h"

namespace tessera::cpu {

// A primitive on bools, or on integers narrower than i64, in lanes of their own width. It gives the
// low bits of what the step on i64 gives. It has no loop where that would not hold.
Step narrow_step_for(expr::Prim prim, DType dtype);

}  // namespace tessera::cpu
