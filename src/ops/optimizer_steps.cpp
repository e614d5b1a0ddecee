#include "src/ops/optimizer_steps.h"

#include <cmath>

#include "src/ops/formula.h"

namespace tessera {
namespace {

const Op& kAdamWUpdate = implement_formulas("adamw_update", [](const Terms& in) {
  const auto term = [&](std::string_view name) { return cast(in.raw(name), in.type()); };
  const expr::Expr gradient = term("gradient");
  const expr::Expr mean = term("mean") + in["mean_rate"] * (gradient - term("mean"));
  const expr::Expr square =
      term("square") + in["square_rate"] * (gradient * gradient - term("square"));
  const expr::Expr change =
      in["step_size"] * mean / (sqrt(square) * in["square_scale"] + in["eps"]);
  return expr::Exprs{term("parameter") * in["decay"] - change, mean, square};
});

}  // namespace

void adamw_update(const Tensor& parameter, const Tensor& gradient, const Tensor& mean,
                  const Tensor& square, const AdamWStep& step) {
  const auto bias_correction = [&](double beta) { return 1 - std::pow(beta, step.step); };
  kAdamWUpdate(parameter, gradient, mean, square, 1 - step.lr * step.weight_decay,
               step.lr / bias_correction(step.beta1), 1 - step.beta1, 1 - step.beta2,
               1 / std::sqrt(bias_correction(step.beta2)), step.eps);
}

}  // namespace tessera
