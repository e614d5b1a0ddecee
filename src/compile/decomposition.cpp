#include "src/compile/decomposition.h"

#include <tessera/ops/pointwise.h>
#include <tessera/ops/views.h>

namespace tessera::compiler {
namespace {

// With the running statistics it is an affine map of each channel.
Tensor batch_norm_for_inference(const Call& call) {
  const Tensor input = call.tensor("input");
  if (input.dim() < 2) return {};
  Shape shape(input.dim() - 1, 1);
  shape[0] = input.size(1);
  const DType compute = accumulator_of(input.dtype());
  const Tensor mean = call.tensor("running_mean"), variance = call.tensor("running_var");
  const Tensor weight = call.tensor("weight"), bias = call.tensor("bias");
  // The op gives the statistics no gradient, and a formula would.
  if (mean.requires_grad() || variance.requires_grad()) return {};

  const Tensor deviation = sqrt(variance.to(compute) + call.args.real("eps"));
  const Tensor scale = weight.defined() ? weight.to(compute) / deviation : 1 / deviation;
  const Tensor scaled =
      (input.to(compute) - reshape(mean, shape).to(compute)) * reshape(scale, shape);
  return (bias.defined() ? scaled + reshape(bias, shape).to(compute) : scaled).to(input.dtype());
}

}  // namespace

Tensor in_pointwise_ops(const Call& call) {
  const bool is_inference = call.op.name() == "batch_norm" && !call.args.flag("training");
  return is_inference ? batch_norm_for_inference(call) : Tensor();
}

}  // namespace tessera::compiler
