#pragma once

#include <tessera/tensor.h>

namespace tessera {

struct SgdStep {
  double lr;
  double weight_decay;
  double momentum;
  double dampening;
  bool nesterov;
};

// Updates a parameter, and its velocity if that is defined, in one pass. Call it under `NoGrad`.
void sgd_update(const Tensor& parameter, const Tensor& gradient, const Tensor& velocity,
                const SgdStep& step);

}  // namespace tessera
