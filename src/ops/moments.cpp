#include <tessera/extend/backward.h>
#include <tessera/ops/normalization.h>
#include <tessera/ops/pointwise.h>
#include <tessera/ops/reductions.h>
#include <tessera/ops/views.h>

#include <limits>

#include "src/array/elementwise.h"
#include "src/ops/recorded_gradient.h"
#include "src/ops/rows.h"
#include "strategies/reductions.h"

namespace tessera {
namespace {

using expr::Exprs;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

double count_of(const Arguments& args, const LocalCall& call) {
  return static_cast<double>(reduced_count(args, call.spec("input").shape));
}

// What the squared deviations are divided by.
double divisor_of(const Arguments& args, const LocalCall& call) {
  const double count = count_of(args, call);
  return count == 0 ? kNan : std::max(count - args.real("correction"), 0.0);
}

template <bool kIsRoot>
void var_kernel(const Arguments& args, LocalCall& call) {
  const Array& input = call.input("input");
  const Array& summary = *call.outputs().back();
  summarize_dims(call, summary, kernels::Summary::moments, input, kept_shape(args, input.shape()));
  const Array squares = summary.select(0, 2);
  evaluate(
      {&call.output()}, {&squares}, {divisor_of(args, call)}, summary.dtype(),
      [](const Exprs& in) -> Exprs { return {kIsRoot ? sqrt(in[0] / in[1]) : in[0] / in[1]}; });
}

void var_mean_kernel(const Arguments& args, LocalCall& call) {
  var_kernel<false>(args, call);
  if (count_of(args, call) == 0) return fill(call.output(1), kNan);
  copy(call.output(1), call.output(2).select(0, 1));
}

// The gradient is `(x - mean) * slope`, plus an equal share of the mean's.
void var_backward_kernel(const Arguments& args, LocalCall& call) {
  const Array& input = call.input("input");
  const Shape kept = kept_shape(args, input.shape());
  const Array summary = contiguous(call.input("summary"));
  const DType compute = accumulator_of(input.dtype());
  const Array mean = cast(field_of(summary, 1, kept), compute);
  const Array squares = field_of(summary, 2, kept);
  const Array grad = reshape(call.input("grad"), kept);
  const Array slope(kept, compute, input.device());
  const Formula of_var = [](const Exprs& in) -> Exprs { return {in[0] * 2 / in[2]}; };
  const Formula of_std = [](const Exprs& in) -> Exprs {
    const expr::Expr root = sqrt(in[1] / in[2]);
    return {where(root == 0, 0, in[0] / (root * in[2]))};
  };
  evaluate({&slope}, {&grad, &squares}, {divisor_of(args, call)}, summary.dtype(),
           args.flag("is_root") ? of_std : of_var);
  if (!args.has("mean_grad")) {
    return evaluate({&call.output()}, {&input, &mean, &slope}, {}, compute,
                    [](const Exprs& in) -> Exprs { return {(in[0] - in[1]) * in[2]}; });
  }
  const Array mean_grad = reshape(call.input("mean_grad"), kept);
  evaluate({&call.output()}, {&input, &mean, &slope, &mean_grad}, {1 / count_of(args, call)},
           compute,
           [](const Exprs& in) -> Exprs { return {(in[0] - in[1]) * in[2] + in[3] * in[4]}; });
}

const Op& kVarBackward = implement("var_backward", {.kernel = var_backward_kernel});

void recorded_gradient(const Arguments& args, Backward& node, bool is_root, bool has_mean) {
  differentiate_formula(node, {"input"}, [&](const Tensors& in) -> Tensors {
    const DimsArg dims = args.has("dim") ? DimsArg(args.integers("dim")) : std::nullopt;
    const Tensor x = in[0].to(accumulator_of(in[0].dtype()));
    const Tensor center = mean(x, dims, {.keepdim = true});
    const double count = static_cast<double>(reduced_count(args, x.shape()));
    const Tensor variance = sum(pow(x - center, 2), dims, {.keepdim = args.flag("keepdim")}) /
                            std::max(count - args.real("correction"), 0.0);
    if (!is_root) {
      Tensors results = {variance};
      if (has_mean) results.push_back(reshape(center, variance.shape()));
      return results;
    }
    // As in the fused gradient, a constant row has none.
    const Tensor is_constant = variance == 0;
    return {where(is_constant, 0, sqrt(where(is_constant, 1, variance)))};
  });
}

template <bool kIsRoot, bool kHasMean>
void var_gradient(const Arguments& args, Backward& node) {
  if (is_gradient_recorded()) return recorded_gradient(args, node, kIsRoot, kHasMean);
  const auto dims = args.has("dim") ? std::optional(args.integers("dim")) : std::nullopt;
  // Where only the mean was used, a correction that leaves no divisor must not spoil its gradient.
  const double correction = node.grad().defined() ? args.real("correction") : 0;
  node.set(0, kVarBackward(node.saved("input"), node.saved("summary"), node.grad_or_zeros(0),
                           kHasMean ? node.grad(1) : Tensor(), dims, correction,
                           args.flag("keepdim"), kIsRoot));
}

const Op& kVar = implement("var", {.kernel = var_kernel<false>,
                                   .gradient = var_gradient<false, false>,
                                   .saves = {"input", "summary"}});
const Op& kStd = implement("std", {.kernel = var_kernel<true>,
                                   .gradient = var_gradient<true, false>,
                                   .saves = {"input", "summary"}});
const Op& kVarMean = implement("var_mean", {.kernel = var_mean_kernel,
                                            .gradient = var_gradient<false, true>,
                                            .saves = {"input", "summary"}});

}  // namespace

template <class>
Tensor var(TensorArg input, const DimsArg& dim, const VarOptions& options) {
  return kVar(input, dim, options.correction, options.keepdim, options.out);
}
template Tensor var<>(TensorArg, const DimsArg&, const VarOptions&);

Tensor var(TensorArg input, const VarOptions& options) { return var(input, std::nullopt, options); }

template <class>
Tensor std(TensorArg input, const DimsArg& dim, const VarOptions& options) {
  return kStd(input, dim, options.correction, options.keepdim, options.out);
}
template Tensor std<>(TensorArg, const DimsArg&, const VarOptions&);

Tensor std(TensorArg input, const VarOptions& options) { return std(input, std::nullopt, options); }

template <class>
VarMean var_mean(TensorArg input, const DimsArg& dim, const VarOptions& options) {
  Tensors results = kVarMean.all(input, dim, options.correction, options.keepdim, options.out);
  return {std::move(results[0]), std::move(results[1])};
}
template VarMean var_mean<>(TensorArg, const DimsArg&, const VarOptions&);

VarMean var_mean(TensorArg input, const VarOptions& options) {
  return var_mean(input, std::nullopt, options);
}

}  // namespace tessera
