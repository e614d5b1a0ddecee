#pragma once

#include <tessera/tensor.h>

#include <vector>

namespace tessera::nn {

/// PyTorch's defaults.
struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
};

/// Adam with decoupled weight decay. The moments have their parameter's layout, so a step is one
/// pass over each rank's own memory and sends nothing.
class AdamW {
 public:
  /// Throws if a tensor is listed twice or an option is out of range.
  explicit AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options = {});

  /// Updates, in place, each parameter that has a gradient.
  void step();
  /// Drops the gradients.
  void zero_grad();
  /// Changes the learning rate of the steps to come.
  void set_lr(double lr);

 private:
  struct State {
    Tensor parameter;
    Tensor mean = {};
    Tensor mean_square = {};
    std::int64_t steps = 0;
  };

  std::vector<State> states_;
  AdamWOptions options_;
};

}  // namespace tessera::nn
