#include <tessera/autograd.h>
#include <tessera/extend/node.h>
#include <tessera/factories.h>
#include <tessera/nn/adamw.h>

#include <cmath>
#include <set>

#include "src/dispatch/tensor_impl.h"
#include "src/ops/optimizer_steps.h"

namespace tessera::nn {
namespace {

void check_range(std::string_view name, double value, double limit = INFINITY) {
  require(value >= 0 && value < limit, "AdamW: {} must be in [0, {}), but is {}", name, limit,
          value);
}

}  // namespace

AdamW::AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options)
    : options_(options) {
  check_range("lr", options.lr);
  check_range("beta1", options.beta1, 1);
  check_range("beta2", options.beta2, 1);
  check_range("eps", options.eps);
  check_range("weight_decay", options.weight_decay);
  std::set<const TensorImpl*> seen;
  for (const Tensor& parameter : parameters) {
    const TensorImpl& impl = parameter.impl();
    require(!impl.edge.node || impl.edge.node->is_leaf,
            "AdamW: tensor {} is the result of an op, so it gets no gradient: pass the parameter "
            "that it was made from",
            states_.size());
    require(seen.insert(&impl).second,
            "AdamW: tensor {} is listed twice, and would be updated twice", states_.size());
    states_.push_back({parameter});
  }
}

void AdamW::step() {
  const NoGrad no_grad;
  for (State& state : states_) {
    const Tensor gradient = state.parameter.grad();
    if (!gradient.defined()) continue;
    if (state.steps == 0) {
      // Squares of small gradients would vanish in 16 bits.
      const FactoryOptions wide = {.dtype = accumulator_of(gradient.dtype())};
      state.mean = zeros_like(gradient, wide);
      state.mean_square = zeros_like(gradient, wide);
    }
    adamw_update(state.parameter, gradient, state.mean, state.mean_square,
                 {options_.lr, options_.beta1, options_.beta2, options_.eps, options_.weight_decay,
                  ++state.steps});
  }
}

void AdamW::zero_grad() {
  for (const State& state : states_) state.parameter.set_grad({});
}

void AdamW::set_lr(double lr) {
  check_range("lr", lr);
  options_.lr = lr;
}

}  // namespace tessera::nn
