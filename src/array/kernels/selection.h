#pragma once

#include <tessera/extend/array.h>

#include "src/array/kernel.h"

namespace tessera::kernels {

// Which values come first. Of equal ones the earliest does; all NaNs are equal, and so are -0 and
// 0.
struct Order {
  bool is_descending;
  // NaN comes before every number, or else after.
  bool is_nan_first;
};

// For each row of `in` along `dim`, writes the positions of the `k = indices.size(dim)` elements
// that come first, in that order, each plus `start`. With `k` of 1 it is an argmax, and with the
// row's length a stable argsort; `k` is never more.
//
// `in` has any dtype and `indices` is i64. They have one rank, of at least 1, one shape but for
// `dim`, and any strides.
struct Selection {
  const Array& indices;
  const Array& in;
  int dim;
  Order order;
  std::int64_t start = 0;

  Device device() const { return indices.device(); }
};
inline constinit Kernel<const Selection&> select_first{"select_first"};

}  // namespace tessera::kernels
