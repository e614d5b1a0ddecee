#pragma once

#include <tessera/extend/array.h>

#include "src/array/kernels/epilogue.h"

namespace tessera {

// What becomes of a product p: `alpha * p + beta * addend`, and then the epilogue.
struct Blend {
  const Array* addend = nullptr;  // It broadcasts to the matrices of the result.
  Scalar alpha = 1;
  Scalar beta = 1;
  kernels::Epilogue* epilogue = nullptr;
};

// Multiplies local matrices of any dtype and size, whose leading dimensions broadcast to those of
// `out`, which is row-major.
void multiply_into(const Array& out, const Array& a, const Array& b, const Blend& blend = {});

}  // namespace tessera
