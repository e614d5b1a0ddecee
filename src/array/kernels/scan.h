#pragma once

#include <tessera/extend/array.h>

#include "src/array/kernel.h"

namespace tessera::kernels {

// Writes the inclusive running sums of each row of `in` along `dim`: from the row's first element
// on, or with `is_reversed` from its last one back.
//
// `out` and `in` have one shape, a rank of at least 1 and any strides, and do not overlap. They
// have one dtype, or `out` is i64 and `in` an integer or bool. Floats are summed in f32 or wider
// (f64 in f64) and the rest in i64, in an order that depends on shapes and strides alone.
struct Scan {
  const Array& out;
  const Array& in;
  // What each row's sums start from, or left out for zero. It has the shape of `in` with 1 at
  // `dim`, any strides, and the dtype f64, f32 or i64 in which `out` would be computed.
  const Array& carry;
  int dim;
  bool is_reversed;

  Device device() const { return out.device(); }
};
inline constinit Kernel<const Scan&> cumsum{"cumsum"};

}  // namespace tessera::kernels
