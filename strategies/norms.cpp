#include <cmath>

#include "strategies/catalog.h"
#include "strategies/reductions.h"

namespace tessera {
namespace {

void vector_norm_rule(const Arguments& args, Rule& rule) {
  require_floating(rule, "input");
  const TensorSpec& input = rule.input("input");
  const DType dtype = args.has("dtype") ? args.dtype("dtype") : input.dtype;
  const double order = args.real("ord");
  require(is_floating(dtype), "'dtype' must be a floating one, got {}", dtype);
  require(!std::isnan(order), "'ord' is NaN");
  for (Factor* factor : declare_reduction(rule, {dtype})) factor->reduces(NormPartial(order));
  require(reduced_count(args, input.shape) > 0 || (order >= 0 && std::isfinite(order)),
          "a norm of order {} needs an element, but a reduced dimension of {} is empty", order,
          input.shape);
  // The parts of order 0 are counts, and one count may be split into several that are not zero.
  if (order != 0 && dtype == input.dtype) rule.passes(NormPartial(order), {0});
}

// Nothing is read of the input, so it stays where it is.
void known_norm_rule(const Arguments& /*args*/, Rule& rule) {
  declare_reduction(rule, {rule.input("norm").dtype});
}

void norm_gradient_rule(const Arguments& /*args*/, Rule& rule) {
  const TensorSpec& input = rule.input("input");
  rule.output(input.shape, input.dtype, 0);
  rule.broadcast_factors();
}

const bool declared = [] {
  declare(
      "vector_norm(Tensor input, float ord=2, int[]? dim=null, bool keepdim=false, "
      "DType? dtype=null) -> Tensor",
      "Over a sharded dimension the result is `N(ord)`. An input that is `N(ord)` stays so, unless "
      "the order is 0.",
      vector_norm_rule);
  declare(
      "foreach_norm(Tensor[] tensors, float ord=2, DType? dtype=null) -> Tensor[]",
      "Any dimension may be sharded. The results are replicated, by one collective for each mesh.",
      nullptr);
  declare("known_norm(Tensor input, Tensor norm, float ord) -> Tensor", "", known_norm_rule);
  declare("norm_gradient(Tensor input, Tensor gradient, Tensor? norm, float ord) -> Tensor", "",
          norm_gradient_rule);
  return true;
}();

}  // namespace
}  // namespace tessera
