#include <tessera/autograd.h>
#include <tessera/extend/backward.h>
#include <tessera/ops/normalization.h>
#include <tessera/ops/pointwise.h>

#include "src/array/elementwise.h"
#include "src/dispatch/history.h"
#include "src/dispatch/movement.h"
#include "src/ops/rows.h"
#include "strategies/summaries.h"

namespace tessera {
namespace {

using expr::Exprs;
using kernels::Summary;

// The shape in which one value for each channel broadcasts to `input`.
Shape channel_shape(const Array& input) {
  Shape shape(input.shape().size(), 1);
  shape[1] = input.size(1);
  return shape;
}

std::int64_t values_per_channel(Shape shape) {
  shape[1] = 1;
  return shape.numel();
}

// An argument in that shape, or `neutral` if it is null.
Array per_channel(const LocalCall& call, std::string_view name, double neutral = 0) {
  const Array& input = call.input("input");
  const Array& given = call.input(name);
  return given ? reshape(given, channel_shape(input))
               : filled(channel_shape(input), neutral, f32, input.device());
}

void find_statistics(const LocalCall& call, const Array& mean, const Array& variance) {
  if (call.input("running_mean")) {
    copy(mean, per_channel(call, "running_mean"));
    return copy(variance, per_channel(call, "running_var"));
  }
  const Shape& shape = mean.shape();
  const Array summary({kMomentFields, shape[1]}, mean.dtype(), mean.device());
  summarize_dims(call, summary, Summary::moments, call.input("input"), shape);
  const Array count = field_of(summary, 0, shape), center = field_of(summary, 1, shape),
              squares = field_of(summary, 2, shape);
  evaluate({&mean, &variance}, {&count, &center, &squares}, {}, mean.dtype(),
           [](const Exprs& in) -> Exprs {
             return {in[1], in[2] / max(in[0], 1)};
           });
}

void normalize_channels_kernel(const Arguments& args, LocalCall& call) {
  const Array& input = call.input("input");
  const Shape shape = channel_shape(input);
  const Array mean = reshape(call.output(1), shape), variance = reshape(call.output(2), shape);
  find_statistics(call, mean, variance);
  const Array weight = per_channel(call, "weight", 1), bias = per_channel(call, "bias");
  const Array scale(shape, mean.dtype(), input.device());
  evaluate({&scale}, {&weight, &variance}, {args.real("eps")}, mean.dtype(),
           [](const Exprs& in) -> Exprs { return {in[0] / sqrt(in[1] + in[2])}; });
  evaluate({&call.output()}, {&input, &mean, &scale, &bias}, {}, mean.dtype(),
           [](const Exprs& in) -> Exprs { return {(in[0] - in[1]) * in[2] + in[3]}; });
}

void normalize_channels_backward_kernel(const Arguments& args, LocalCall& call) {
  const Array& input = call.input("input");
  const Array& grad = call.input("grad");
  const Shape shape = channel_shape(input);
  const Array mean = per_channel(call, "mean"), variance = per_channel(call, "variance");
  const Array weight = per_channel(call, "weight", 1);
  const DType compute = mean.dtype();

  const Array sums({2, shape[1]}, compute, input.device());
  const Array sum = field_of(sums, 0, shape), dot = field_of(sums, 1, shape);
  reduce_into(sum, grad, Reduce::sum);
  evaluate_reduced(dot, Reduce::sum, {&input, &mean, &grad}, {}, compute,
                   [](const Exprs& in) -> Exprs { return {(in[0] - in[1]) * in[2]}; });
  merge_ranks(call, sums, Summary::sums);

  const Array weight_grad = reshape(call.output(1), shape),
              bias_grad = reshape(call.output(2), shape);
  const Array terms({3, shape[1]}, compute, input.device());
  const Array scale = field_of(terms, 0, shape), shift = field_of(terms, 1, shape),
              slope = field_of(terms, 2, shape);
  evaluate({&weight_grad, &bias_grad, &scale, &shift, &slope}, {&sum, &dot, &variance, &weight},
           {args.real("eps"), values_per_channel(call.spec("input").shape)}, compute,
           [](const Exprs& in) -> Exprs {
             const expr::Expr spread = in[2] + in[4], count = in[5];
             return {in[1] / sqrt(spread), in[0], in[3] / sqrt(spread), in[0] / count,
                     in[1] / (spread * count)};
           });
  if (!args.flag("training")) {
    return evaluate({&call.output()}, {&grad, &scale}, {}, compute,
                    [](const Exprs& in) -> Exprs { return {in[0] * in[1]}; });
  }
  evaluate(
      {&call.output()}, {&grad, &shift, &input, &mean, &slope, &scale}, {}, compute,
      [](const Exprs& in) -> Exprs { return {(in[0] - in[1] - (in[2] - in[3]) * in[4]) * in[5]}; });
}

const Op& kNormalizeChannelsBackward =
    implement("normalize_channels_backward", {.kernel = normalize_channels_backward_kernel});

void normalize_channels_gradient(const Arguments& args, Backward& node) {
  Tensors gradients = kNormalizeChannelsBackward.all(
      node.saved("input"), node.grad(), node.saved("mean"), node.saved("variance"),
      node.saved("weight"), args.real("eps"), !args.has("running_mean"));
  node.set("input", std::move(gradients[0]));
  node.set("weight", std::move(gradients[1]));
  node.set("bias", std::move(gradients[2]));
}

const Op& kNormalizeChannels =
    implement("normalize_channels", {.kernel = normalize_channels_kernel,
                                     .gradient = normalize_channels_gradient,
                                     .saves = {"input", "weight", "mean", "variance"}});

// The running variance estimates that of the population, so it takes the unbiased one.
void update_running(const Tensors& running, const Tensors& results, double count, double momentum) {
  if (this_thread_rerun != nullptr && this_thread_rerun->is_repeat()) return;
  const NoGrad no_grad;
  const Tensors batch = {results[1], results[2] * (count / (count - 1))};
  const Layout layouts[] = {running[0].layout().resolved(), running[1].layout().resolved()};
  const Tensors moved = relayout_all(batch, layouts);
  for (int i = 0; i < 2; ++i) running[i].copy_(running[i] * (1 - momentum) + moved[i] * momentum);
}

Tensors batch_norm_composite(const Call& call) {
  const Tensor input = call.tensor("input"), weight = call.tensor("weight"),
               bias = call.tensor("bias");
  const Tensors running = {call.tensor("running_mean"), call.tensor("running_var")};
  const double eps = call.args.real("eps");
  if (input.shape() == Shape{0}) return {input.clone()};
  require(input.dim() >= 2, "expected [batch, channels, ...], got shape {}", input.shape());
  require(running[0].defined() == running[1].defined(),
          "give both 'running_mean' and 'running_var', or neither");
  if (!call.args.flag("training")) {
    require(running[0].defined(),
            "it needs 'running_mean' and 'running_var' unless 'training' is set");
    return {kNormalizeChannels(input, running[0], running[1], weight, bias, eps)};
  }

  const std::int64_t count = values_per_channel(input.shape());
  require(count != 1, "training needs more than one value for each channel, got shape {}",
          input.shape());
  for (const Tensor& statistic : running) {
    if (!statistic.defined()) continue;
    require(
        is_floating(statistic.dtype()) && statistic.shape() == Shape{input.size(1)},
        "the running statistics must be floating, with one entry for each of {} channels, got {}{}",
        input.size(1), statistic.dtype(), statistic.shape());
  }
  const Tensors results =
      kNormalizeChannels.all(input, std::nullopt, std::nullopt, weight, bias, eps);
  if (running[0].defined() && count > 0) {
    update_running(running, results, static_cast<double>(count), call.args.real("momentum"));
  }
  return {results[0]};
}

const Op& kBatchNorm = implement("batch_norm", {.composite = batch_norm_composite});

}  // namespace

Tensor batch_norm(TensorArg input, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight, const Tensor& bias, const BatchNormOptions& options) {
  return kBatchNorm(input, running_mean, running_var, weight, bias, options.training,
                    options.momentum, options.eps, options.out);
}

}  // namespace tessera
