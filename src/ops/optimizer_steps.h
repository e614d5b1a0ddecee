#pragma once

#include <tessera/tensor.h>

namespace tessera {

struct AdamWStep {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  std::int64_t step;  // From 1.
};

// Updates a parameter and its two moments in one pass. Call it under `NoGrad`.
void adamw_update(const Tensor& parameter, const Tensor& gradient, const Tensor& mean,
                  const Tensor& square, const AdamWStep& step);

}  // namespace tessera
