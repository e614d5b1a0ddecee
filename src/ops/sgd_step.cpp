#include "src/ops/sgd_step.h"

#include "src/ops/formula.h"

namespace tessera {
namespace {

expr::Expr term(const Terms& in, std::string_view name) { return cast(in.raw(name), in.type()); }

expr::Expr slope(const Terms& in) {
  return term(in, "gradient") + in["weight_decay"] * term(in, "parameter");
}

const Op& kSgdUpdate = implement_formulas("sgd_update", [](const Terms& in) {
  return expr::Exprs{term(in, "parameter") - in["lr"] * slope(in)};
});

const Op& kMomentumUpdate = implement_formulas("momentum_update", [](const Terms& in) {
  const expr::Expr velocity = in["momentum"] * term(in, "velocity") + in["gain"] * slope(in);
  const expr::Expr change =
      in.args.flag("nesterov") ? slope(in) + in["momentum"] * velocity : velocity;
  return expr::Exprs{term(in, "parameter") - in["lr"] * change, velocity};
});

}  // namespace

void sgd_update(const Tensor& parameter, const Tensor& gradient, const Tensor& velocity,
                const SgdStep& step) {
  if (velocity.defined()) {
    kMomentumUpdate(parameter, gradient, velocity, step.lr, step.weight_decay, step.momentum,
                    1 - step.dampening, step.nesterov);
  } else {
    kSgdUpdate(parameter, gradient, step.lr, step.weight_decay);
  }
}

}  // namespace tessera
