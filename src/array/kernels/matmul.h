#pragma once

#include <tessera/extend/array.h>

#include "src/array/kernel.h"
#include "src/array/kernels/epilogue.h"

namespace tessera::kernels {

// out = alpha * a b + beta * addend, for matrices [m, k] and [k, n], or for as many of each,
// [batch, m, k] and [batch, k, n].
//
// `a` and `b` have one floating dtype and any strides, broadcast ones too. Everything is summed in
// that dtype's accumulator and rounded once. `out` is row-major, has that dtype or the
// accumulator's, overlaps nothing and is not empty; k is at least 1.
struct Matmul {
  const Array& out;
  const Array& a;
  const Array& b;
  // May be left out. It broadcasts to `out` as in NumPy, and has the dtype of `a` or of `out`.
  const Array& addend;
  double alpha = 1;
  double beta = 1;
  Epilogue* epilogue = nullptr;

  Device device() const { return out.device(); }
};
inline constinit Kernel<const Matmul&> matmul{"matmul"};

}  // namespace tessera::kernels
