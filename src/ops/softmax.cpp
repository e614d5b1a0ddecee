#include "src/array/kernels/softmax.h"

#include <tessera/extend/backward.h>
#include <tessera/ops/pointwise.h>
#include <tessera/ops/reductions.h>
#include <tessera/ops/softmax.h>

#include "src/array/elementwise.h"
#include "src/ops/recorded_gradient.h"
#include "src/ops/reductions.h"
#include "src/ops/rows.h"
#include "strategies/reductions.h"
#include "strategies/summaries.h"

namespace tessera {
namespace {

using expr::Exprs;
using kernels::Phase;
using kernels::Summary;

RowFrame frame_along_dim(const Arguments& args, const Array& output) {
  const int dim = wrap_dim(args.integer("dim"), output.rank());
  return {output, dim, dim + 1};
}

// The input as the result's dtype has it. Kernels widen floats as they read them.
Array converted_input(const LocalCall& call) {
  const Array& input = call.input("input");
  const DType dtype = call.output().dtype();
  const bool is_exact = is_floating(input.dtype()) && promote(input.dtype(), dtype) == dtype;
  return is_exact ? input : cast(input, dtype);
}

template <bool kIsLog>
void softmax_kernel(const Arguments& args, LocalCall& call) {
  const Array input = converted_input(call);
  const Array& output = call.output();
  RowFrame frame = frame_along_dim(args, output);
  const auto from = frame.input(input), to = frame.output(output);
  const Array summary({kExponentialFields, frame.rows().count()}, accumulator_of(output.dtype()),
                      output.device());
  summarize_and_finish(call, summary, Summary::exponentials, [&](Phase phase) {
    kernels::softmax({frame.rows(), phase, summary, from, to, kIsLog});
  });
  frame.flush();
}

void softmax_backward_kernel(const Arguments& args, LocalCall& call) {
  const Array& result = call.input("output");
  RowFrame frame = frame_along_dim(args, call.output());
  const auto y = frame.input(result), grad = frame.input(call.input("grad"));
  const auto to = frame.output(call.output());
  const Array summary({1, frame.rows().count()}, accumulator_of(result.dtype()), result.device());
  summarize_and_finish(call, summary, Summary::sums, [&](Phase phase) {
    kernels::softmax_backward({frame.rows(), phase, summary, y, grad, to, args.flag("is_log")});
  });
  frame.flush();
}

const Op& kSoftmaxBackward = implement("softmax_backward", {.kernel = softmax_backward_kernel});

template <bool kIsLog>
void softmax_gradient(const Arguments& args, Backward& node) {
  if (is_gradient_recorded()) {
    const Tensor result = node.saved("output");
    const Tensor terms = kIsLog ? node.grad() : node.grad() * result;
    const Tensor total = sum(terms, args.integer("dim"), {.keepdim = true});
    return node.set(0, terms - (kIsLog ? exp(result) : result) * total);
  }
  node.set(0, kSoftmaxBackward(node.saved("output"), node.grad(), args.integer("dim"), kIsLog,
                               node.spec(0)->dtype));
}

const Op& kSoftmax = implement(
    "softmax",
    {.kernel = softmax_kernel<false>, .gradient = softmax_gradient<false>, .saves = {"output"}});
const Op& kLogSoftmax = implement(
    "log_softmax",
    {.kernel = softmax_kernel<true>, .gradient = softmax_gradient<true>, .saves = {"output"}});

void logsumexp_kernel(const Arguments& args, LocalCall& call) {
  const Array input = converted_input(call);
  const Array& output = call.output();
  const Array& summary = call.output(1);
  summarize_dims(call, summary, Summary::exponentials, input, kept_shape(args, input.shape()));
  const Array greatest = summary.select(0, 0), sum = summary.select(0, 1);
  evaluate({&output}, {&greatest, &sum}, {}, summary.dtype(),
           [](const Exprs& in) -> Exprs { return {in[0] + log(in[1])}; });
}

// It starts from the summary, since the result may have been rounded to 16 bits.
void logsumexp_backward_kernel(const Arguments& args, LocalCall& call) {
  const Array& input = call.input("input");
  const Shape kept = kept_shape(args, input.shape());
  const Array summary = contiguous(call.input("summary"));
  const Array greatest = field_of(summary, 0, kept), sum = field_of(summary, 1, kept);
  const Array grad = reshape(call.input("grad"), kept);
  const Array scale(kept, summary.dtype(), summary.device());
  evaluate({&scale}, {&grad, &sum}, {}, summary.dtype(),
           [](const Exprs& in) -> Exprs { return {in[0] / in[1]}; });
  evaluate({&call.output()}, {&input, &greatest, &scale}, {}, summary.dtype(),
           [](const Exprs& in) -> Exprs { return {exp(in[0] - in[1]) * in[2]}; });
}

const Op& kLogsumexpBackward =
    implement("logsumexp_backward", {.kernel = logsumexp_backward_kernel});

void logsumexp_gradient(const Arguments& args, Backward& node) {
  if (is_gradient_recorded()) {
    const Tensor input = node.saved("input");
    const Tensor wide = input.to(accumulator_of(input.dtype()));
    const Tensor shares = exp(wide - logsumexp(wide, args.integers("dim"), {.keepdim = true}));
    return node.set(0, shares * with_kept_dims(args, node.grad(), input.shape()));
  }
  node.set(0, kLogsumexpBackward(node.saved("input"), node.saved("summary"), node.grad(),
                                 args.integers("dim"), args.flag("keepdim")));
}

const Op& kLogsumexp = implement(
    "logsumexp",
    {.kernel = logsumexp_kernel, .gradient = logsumexp_gradient, .saves = {"input", "summary"}});

}  // namespace

Tensor softmax(TensorArg input, std::int64_t dim, const SoftmaxOptions& options) {
  return kSoftmax(input, dim, options.dtype, options.out);
}

Tensor log_softmax(TensorArg input, std::int64_t dim, const SoftmaxOptions& options) {
  return kLogSoftmax(input, dim, options.dtype, options.out);
}

Tensor logsumexp(TensorArg input, const DimsArg& dim, const LogsumexpOptions& options) {
  return kLogsumexp(input, dim, options.keepdim, options.out);
}

}  // namespace tessera
