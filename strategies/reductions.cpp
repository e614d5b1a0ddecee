#include "strategies/reductions.h"

#include "strategies/catalog.h"

namespace tessera {
namespace {

// Parts that were converted one by one would not combine to the converted whole.
void combine(Rule& rule, Reduce reduce, DType dtype) {
  for (Factor* factor : declare_reduction(rule, {dtype})) factor->reduces(Partial(reduce));
  if (rule.input("input").dtype == dtype) rule.passes(Partial(reduce), {0});
}

RuleFunction arithmetic_rule(Reduce reduce) {
  return [reduce](const Arguments& args, Rule& rule) {
    const DType given = rule.input("input").dtype;
    combine(rule, reduce,
            args.has("dtype")    ? args.dtype("dtype")
            : is_floating(given) ? given
                                 : i64);
  };
}

// A mean is a sum whose terms are divided by the global count, so uneven shards weigh rightly.
void mean_rule(const Arguments& args, Rule& rule) {
  const DType dtype = args.has("dtype") ? args.dtype("dtype") : rule.input("input").dtype;
  require(is_floating(dtype), "expected a floating tensor, got {}: give a floating 'dtype'", dtype);
  combine(rule, Reduce::sum, dtype);
}

RuleFunction extreme_rule(Reduce reduce) {
  return [reduce](const Arguments& args, Rule& rule) {
    const TensorSpec& input = rule.input("input");
    combine(rule, reduce, input.dtype);
    require(reduced_count(args, input.shape) > 0,
            "there is nothing to choose from: a reduced dimension of {} is empty", input.shape);
  };
}

RuleFunction truth_rule(Reduce reduce) {
  return [reduce](const Arguments& /*args*/, Rule& rule) { combine(rule, reduce, boolean); };
}

// The extreme, and how many elements reach it, in f64.
void extreme_and_ties_rule(const Arguments& /*args*/, Rule& rule) {
  for (Factor* factor : declare_reduction(rule, {rule.input("input").dtype, f64}))
    factor->summarizes(2 * sizeof(double));
}

void declare_combining(std::string_view name, std::string_view parameters, Reduce reduce,
                       RuleFunction rule) {
  declare(
      fmt::format("{}(Tensor input{}) -> Tensor", name, parameters),
      fmt::format("Over a sharded dimension the result is `{0}`. An input that is `{0}` stays so.",
                  to_string(Partial(reduce))),
      std::move(rule));
}

const bool declared = [] {
  const std::string over_dims = ", int[]? dim=null, bool keepdim=false";
  const std::string as_dtype = ", DType? dtype=null";
  declare_combining("sum", over_dims + as_dtype, Reduce::sum, arithmetic_rule(Reduce::sum));
  declare_combining("mean", over_dims + as_dtype, Reduce::sum, mean_rule);
  declare_combining("prod", ", int? dim=null, bool keepdim=false" + as_dtype, Reduce::prod,
                    arithmetic_rule(Reduce::prod));
  for (const Reduce reduce : {Reduce::max, Reduce::min}) {
    declare_combining("a" + to_string(reduce), over_dims, reduce, extreme_rule(reduce));
    declare_combining(to_string(reduce), "", reduce, extreme_rule(reduce));
  }
  for (const Reduce reduce : {Reduce::all, Reduce::any}) {
    declare_combining(to_string(reduce), over_dims, reduce, truth_rule(reduce));
  }
  declare(
      "extreme_and_ties(Tensor input, int[]? dim, bool keepdim, bool is_max) -> (Tensor extreme, "
      "Tensor ties)",
      "", extreme_and_ties_rule);
  return true;
}();

}  // namespace

std::vector<Factor*> declare_reduction(Rule& rule, std::initializer_list<DType> dtypes) {
  const Shape& from = rule.input("input").shape;
  const std::vector<bool> is_reduced = listed_dims(rule.args, "dim", from.rank());
  const bool keeps_dims = rule.args.has("keepdim") && rule.args.flag("keepdim");
  std::vector<Factor*> reduced;
  Shape shape;
  for (int dim = 0; dim < from.rank(); ++dim) {
    Factor& factor = rule.factor(fmt::format("dim {}", dim), from[dim]).input(0, dim);
    if (is_reduced[dim]) {
      reduced.push_back(&factor);
      if (keeps_dims) shape.push_back(1);
      continue;
    }
    for (int index = 0; index < std::ssize(dtypes); ++index) factor.output(index, shape.rank());
    shape.push_back(from[dim]);
  }
  for (const DType dtype : dtypes) rule.output(shape, dtype);
  return reduced;
}

Shape kept_shape(const Arguments& args, const Shape& shape) {
  if (!args.has("dim") || shape.empty()) return Shape(shape.size(), 1);
  Shape kept = shape;
  for (const std::int64_t dim : args.integers("dim")) kept[wrap_dim(dim, shape.rank())] = 1;
  return kept;
}

std::int64_t reduced_count(const Arguments& args, const Shape& shape) {
  const Shape kept = kept_shape(args, shape);
  std::int64_t count = 1;
  for (int dim = 0; dim < shape.rank(); ++dim) count *= kept[dim] == 1 ? shape[dim] : 1;
  return count;
}

}  // namespace tessera
