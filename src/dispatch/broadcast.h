#pragma once

#include <tessera/extend/spec.h>
#include <tessera/tensor.h>

namespace tessera {

// The gradient of a tensor of `shape`: adds up the copies that broadcasting made.
Tensor sum_to(Tensor gradient, const Shape& shape);

// What stands for the undefined gradient of a tensor.
Tensor zero_gradient(const TensorSpec& spec);

}  // namespace tessera
