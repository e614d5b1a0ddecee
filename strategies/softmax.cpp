#include "strategies/catalog.h"
#include "strategies/summaries.h"

namespace tessera {
namespace {

// The result and every operand have one shape, and rows along `dim`. In memory the result
// follows the last operand: the input, or the gradient, which is likelier to be row-major.
void declare_rows(Rule& rule, DType dtype, std::int64_t summary_bytes) {
  const Shape& shape = rule.inputs[0]->shape;
  const int along = wrap_dim(rule.args.integer("dim"), shape.rank());
  rule.output(shape, dtype, static_cast<int>(rule.inputs.size()) - 1);
  for (int dim = 0; dim < shape.rank(); ++dim) {
    Factor& factor = rule.factor(fmt::format("dim {}", dim), shape[dim]).output(0, dim);
    for (int operand = 0; operand < std::ssize(rule.inputs); ++operand) factor.input(operand, dim);
    if (dim == along) factor.summarizes(summary_bytes);
  }
}

void softmax_rule(const Arguments& args, Rule& rule) {
  const DType dtype = args.has("dtype") ? args.dtype("dtype") : rule.input("input").dtype;
  require(is_floating(dtype), "expected a floating tensor, got {}: give a floating 'dtype'", dtype);
  declare_rows(rule, dtype, kExponentialFields * size_of(accumulator_of(dtype)));
}

void softmax_backward_rule(const Arguments& args, Rule& rule) {
  declare_rows(rule, args.dtype("dtype"), size_of(accumulator_of(rule.input("output").dtype)));
}

void logsumexp_rule(const Arguments& /*args*/, Rule& rule) {
  const DType given = rule.input("input").dtype;
  const DType dtype = is_floating(given) ? given : f32;
  declare_summarized(rule, {dtype}, kExponentialFields, accumulator_of(dtype));
}

const bool declared = [] {
  constexpr std::string_view kMerges =
      "Any dimension may be sharded. Along `dim`, one collective merges each row's maximum and sum "
      "of exponentials.";
  declare("softmax(Tensor input, int dim, DType? dtype=null) -> Tensor", kMerges, softmax_rule);
  declare("log_softmax(Tensor input, int dim, DType? dtype=null) -> Tensor", kMerges, softmax_rule);
  declare(
      "softmax_backward(Tensor output, Tensor grad, int dim, bool is_log, DType dtype) -> Tensor",
      "", softmax_backward_rule);
  declare(
      "logsumexp(Tensor input, int[] dim, bool keepdim=false) -> (Tensor output, Saved summary)",
      kMerges, logsumexp_rule);
  declare(
      "logsumexp_backward(Tensor input, Tensor summary, Tensor grad, int[] dim, bool keepdim) -> "
      "Tensor",
      "", summarized_gradient_rule);
  return true;
}();

}  // namespace
}  // namespace tessera
