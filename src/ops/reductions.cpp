#include "strategies/reductions.h"

#include <tessera/ops/pointwise.h>
#include <tessera/ops/reductions.h>
#include <tessera/ops/views.h>

#include "src/array/elementwise.h"
#include "src/dispatch/backward.h"
#include "src/dispatch/local_call.h"

namespace tessera {
namespace {

void add_up(const Arguments& args, const LocalCall& call, double divisor) {
  const Array& given = call.input("input");
  // A `dtype` converts each element first, which only matters where it rounds.
  const DType dtype = call.output_spec().dtype;
  const DType from = call.spec(0).dtype;
  const bool is_exact = from == dtype || (promote(from, dtype) == dtype && size_of(dtype) > 2);
  const Array input = is_exact ? given : cast(given, dtype);
  reduce_into(*call.output().view(kept_shape(args, input.shape())), input, Reduce::sum, divisor);
}

// A result's gradient, repeated along the reduced dimensions.
Tensor spread(const Arguments& args, const Tensor& gradient, const Shape& shape) {
  return expand(reshape(gradient, kept_shape(args, shape)), shape);
}

const Op& kSum = implement(
    "sum", {.kernel = [](const Arguments& args, LocalCall& call) { add_up(args, call, 1); },
            .gradient =
                [](const Arguments& args, Backward& node) {
                  node.set(0, spread(args, node.grad(), node.spec(0)->shape));
                }});

const Op& kMean = implement(
    "mean", {.kernel =
                 [](const Arguments& args, LocalCall& call) {
                   add_up(args, call, double(reduced_count(args, call.spec(0).shape)));
                 },
             .gradient =
                 [](const Arguments& args, Backward& node) {
                   const Shape& shape = node.spec(0)->shape;
                   node.set(0, spread(args, node.grad() / reduced_count(args, shape), shape));
                 }});

}  // namespace

Tensor sum(TensorArg input, const DimsArg& dim, const SumOptions& options) {
  return kSum(input, dim, options.keepdim, options.dtype, options.out);
}

Tensor sum(TensorArg input, const SumOptions& options) { return sum(input, std::nullopt, options); }

Tensor mean(TensorArg input, const DimsArg& dim, const SumOptions& options) {
  return kMean(input, dim, options.keepdim, options.dtype, options.out);
}

Tensor mean(TensorArg input, const SumOptions& options) {
  return mean(input, std::nullopt, options);
}

}  // namespace tessera
