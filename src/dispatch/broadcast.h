#pragma once

#include <tessera/tensor.h>

namespace tessera {

// The gradient of a tensor of `shape`: adds up the copies that broadcasting made.
Tensor sum_to(Tensor gradient, const Shape& shape);

}  // namespace tessera
