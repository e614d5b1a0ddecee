#include "strategies/reductions.h"

#include "strategies/catalog.h"

namespace tessera {
namespace {

// A mean is a sum whose terms are divided by the global count, so uneven shards weigh rightly.
void add_up(Rule& rule, DType dtype) {
  for (Factor* factor : declare_reduction(rule, {dtype})) factor->reduces(Partial());
  if (rule.input("input").dtype == dtype) rule.passes(Partial(), {0});
}

void sum_rule(const Arguments& args, Rule& rule) {
  const DType given = rule.input("input").dtype;
  add_up(rule, args.has("dtype") ? args.dtype("dtype") : is_floating(given) ? given : i64);
}

void mean_rule(const Arguments& args, Rule& rule) {
  const DType dtype = args.has("dtype") ? args.dtype("dtype") : rule.input("input").dtype;
  require(is_floating(dtype), "expected a floating tensor, got {}: give a floating 'dtype'", dtype);
  add_up(rule, dtype);
}

const bool declared = [] {
  constexpr std::string_view kAdds =
      "Over a sharded dimension the result is a pending sum. A pending sum passes.";
  declare("sum(Tensor input, int[]? dim=null, bool keepdim=false, DType? dtype=null) -> Tensor",
          kAdds, sum_rule);
  declare("mean(Tensor input, int[]? dim=null, bool keepdim=false, DType? dtype=null) -> Tensor",
          kAdds, mean_rule);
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
