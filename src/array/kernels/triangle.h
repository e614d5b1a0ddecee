#pragma once

#include <tessera/extend/array.h>

#include "src/array/kernel.h"

namespace tessera::kernels {

// Copies the elements of `in` whose column less their row is at most `diagonal`, or if `is_upper`
// at least that, and clears the others. The arrays have one shape and dtype, and dense rows. They
// are the same, or do not overlap.
struct Triangle {
  const Array& out;
  const Array& in;
  std::int64_t diagonal;
  bool is_upper;

  Device device() const { return out.device(); }
};

// A device may leave this one out: the op's formula then tests every element.
inline constinit Kernel<const Triangle&> triangle{"triangle"};

}  // namespace tessera::kernels
