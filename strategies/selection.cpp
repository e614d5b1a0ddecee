#include "strategies/catalog.h"

namespace tessera {
namespace {

// Declares the indices, after the values if the op returns those too.
void declare_results(Rule& rule, const Shape& shape) {
  if (rule.args.schema().returns.size() == 2) rule.output(shape, rule.input("input").dtype);
  rule.output(shape, i64);
}

// Every dimension but `dim` holds independent rows.
void split_rows(Rule& rule, int dim) {
  const Shape& shape = rule.input("input").shape;
  const bool drops_dim = rule.outputs[0].shape.rank() < shape.rank();
  for (int other = 0; other < shape.rank(); ++other) {
    if (other == dim) continue;
    Factor& factor = rule.factor(fmt::format("dim{}", other), shape[other]).input(0, other);
    for (int result = 0; result < std::ssize(rule.outputs); ++result) {
      factor.output(result, drops_dim && other > dim ? other - 1 : other);
    }
  }
}

// Each rank offers its best `k` values of each row, with their indices.
void split_candidates(Rule& rule, int dim, std::int64_t k) {
  const TensorSpec& input = rule.input("input");
  if (input.rank() == 0) return;
  rule.factor(fmt::format("dim{}", dim), input.shape[dim])
      .input(0, dim)
      .summarizes(k * (size_of(input.dtype) + size_of(i64)));
}

void topk_rule(const Arguments& args, Rule& rule) {
  Shape shape = rule.input("input").shape;
  const int dim = wrap_dim(args.integer("dim"), shape.rank());
  const std::int64_t k = args.integer("k");
  const std::int64_t length = shape.empty() ? 1 : shape[dim];
  require(k >= 0 && k <= length, "k must be from 0 to {}, the size of dimension {} of {}, got {}",
          length, dim, shape, k);
  if (!shape.empty()) shape[dim] = k;
  declare_results(rule, shape);
  split_rows(rule, dim);
  split_candidates(rule, dim, k);
}

void sort_rule(const Arguments& args, Rule& rule) {
  // Sorting an element takes as long as this many operations of a matrix product.
  constexpr double kFlopsPerElement = 1000;
  const Shape& shape = rule.input("input").shape;
  declare_results(rule, shape);
  split_rows(rule, wrap_dim(args.integer("dim"), shape.rank()));
  rule.flops = kFlopsPerElement * shape.numel();
}

void extreme_rule(const Arguments& args, Rule& rule) {
  Shape shape = rule.input("input").shape;
  const int rank = shape.rank();
  if (!args.has("dim")) {
    require(shape.numel() > 0, "a tensor of shape {} has no element to choose", shape);
    declare_results(rule, Shape(args.flag("keepdim") ? rank : 0, 1));
    for (int dim = 0; dim < rank; ++dim) split_candidates(rule, dim, 1);
    return;
  }
  const int dim = wrap_dim(args.integer("dim"), rank);
  if (rank > 0) {
    require(shape[dim] > 0, "dimension {} of shape {} has no element to choose", dim, shape);
    shape[dim] = 1;
    if (!args.flag("keepdim")) shape.erase(shape.begin() + dim);
  }
  declare_results(rule, shape);
  split_rows(rule, dim);
  split_candidates(rule, dim, 1);
}

const bool declared = [] {
  declare(
      "topk(Tensor input, int k, int dim=-1, bool largest=true) -> (Tensor values, Tensor indices)",
      "Splits any dimension. Along `dim`, ranks merge their best k values and global indices.",
      topk_rule);
  declare(
      "sort(Tensor input, int dim=-1, bool descending=false) -> (Tensor values, Tensor indices)",
      "Splits any dimension but `dim`, which is exchanged for another or gathered.", sort_rule);

  constexpr std::string_view kSharding =
      "Splits any dimension. Along a reduced one, ranks merge their best value and its global "
      "index.";
  for (const std::string extreme : {"max", "min"}) {
    declare(
        extreme +
            "_dim(Tensor input, int dim, bool keepdim=false) -> (Tensor values, Tensor indices)",
        kSharding, extreme_rule);
    declare("arg" + extreme + "(Tensor input, int? dim=null, bool keepdim=false) -> Tensor",
            kSharding, extreme_rule);
  }
  return true;
}();

}  // namespace
}  // namespace tessera
