#include "strategies/catalog.h"

namespace tessera {
namespace {

// A size counted from the back, or 1 for a dimension that the shape lacks.
std::int64_t size_at(const Shape& shape, int dim) {
  return shape.rank() < -dim ? 1 : shape[shape.rank() + dim];
}

Shape joined(Shape leading, std::initializer_list<std::int64_t> last) {
  leading.append(last.begin(), last.end());
  return leading;
}

// The leading dimensions of the query's side and of the keys', which differ only in their heads.
struct Batches {
  Shape of_queries;
  Shape of_keys;
};

Batches check_batches(const Shape& query, const Shape& key, const Shape& value, bool is_grouped) {
  const auto leading = [](const Shape& shape) { return Shape(shape.begin(), shape.end() - 2); };
  Shape keys = broadcast_shapes(leading(key), leading(value));
  const std::int64_t heads = size_at(query, -3);
  const std::int64_t key_heads = size_at(keys, -1);
  if (is_grouped && heads != key_heads) {
    require(key_heads > 0 && heads % key_heads == 0,
            "{} query heads do not make equal groups for {} key heads", heads, key_heads);
    if (!keys.empty()) keys.back() = 1;
  } else {
    require(heads == key_heads || heads == 1 || key_heads == 1,
            "the query has {} heads and the key {}; set enable_gqa to share key heads", heads,
            key_heads);
  }
  Batches batches{broadcast_shapes(leading(query), keys), {}};
  batches.of_keys = batches.of_queries;
  if (!batches.of_keys.empty()) batches.of_keys.back() = key_heads;
  return batches;
}

Batches check_attention(const Arguments& args, Rule& rule) {
  require_floating(rule, "query");
  const TensorSpec& query = rule.input("query");
  const TensorSpec& key = rule.input("key");
  const TensorSpec& value = rule.input("value");
  require(key.dtype == query.dtype && value.dtype == query.dtype,
          "expected one dtype, got {}, {} and {}; convert them with to()", query.dtype, key.dtype,
          value.dtype);
  require(std::min({query.rank(), key.rank(), value.rank()}) >= 2 &&
              query.shape.back() == key.shape.back() &&
              size_at(key.shape, -2) == size_at(value.shape, -2),
          "expected [..., rows, size], [..., keys, size] and [..., keys, value_size], got {}, {} "
          "and {}",
          query.shape, key.shape, value.shape);
  Batches batches = check_batches(query.shape, key.shape, value.shape, args.flag("enable_gqa"));

  const Shape scores =
      joined(batches.of_queries, {size_at(query.shape, -2), size_at(key.shape, -2)});
  if (args.has("attn_mask")) {
    const TensorSpec& mask = rule.input("attn_mask");
    require(mask.dtype == boolean || is_floating(mask.dtype),
            "expected a bool or floating attn_mask, got {}", mask.dtype);
    bool fits = mask.rank() <= scores.rank();
    for (int dim = -mask.rank(); dim < 0; ++dim) {
      fits &= size_at(mask.shape, dim) == 1 || size_at(mask.shape, dim) == size_at(scores, dim);
    }
    require(fits, "an attn_mask of shape {} does not broadcast to the scores, {}", mask.shape,
            scores);
  }
  // The scores are never a tensor, and may be more than an integer counts.
  rule.flops = 2 * static_cast<double>(query.shape.back() + value.shape.back());
  for (const std::int64_t size : scores) rule.flops *= static_cast<double>(size);
  return batches;
}

// Declares a result in the order of an input, where that is not broadcast to it.
void output_like(Rule& rule, std::string_view name, const Shape& shape) {
  const TensorSpec& model = rule.input(name);
  const bool matches = model.rank() == shape.rank() &&
                       std::equal(shape.begin(), shape.end() - 1, model.shape.begin());
  rule.output(shape, model.dtype, matches ? rule.args.operand(name) : -1);
}

// Every tensor of both passes ends in [..., heads, rows or keys, anything], so a factor is a
// position from the back. It serves the query's side, the keys', or both.
void declare_factors(Rule& rule, const Batches& batches, std::initializer_list<int> key_outputs) {
  const auto join = [&](Factor& factor, int dim, bool of_keys, std::int64_t group = 1) {
    for (int i = 0; i < std::ssize(rule.inputs); ++i) {
      const Shape& shape = rule.inputs[i]->shape;
      const bool is_key = i == rule.args.operand("key") || i == rule.args.operand("value");
      if (is_key == of_keys && shape.rank() >= -dim && size_at(shape, dim) == factor.size * group) {
        factor.input(i, shape.rank() + dim, {.scale = group});
      }
    }
    for (int i = 0; i < std::ssize(rule.outputs); ++i) {
      const bool is_key = std::find(key_outputs.begin(), key_outputs.end(), i) != key_outputs.end();
      if (is_key == of_keys) factor.output(i, rule.outputs[i].shape.rank() + dim, {.scale = group});
    }
  };
  const auto split_both = [&](std::string name, int dim) {
    const std::int64_t size = size_at(batches.of_keys, dim + 2);
    Factor& factor = rule.factor(std::move(name), size);
    join(factor, dim, true);
    join(factor, dim, false, size == 0 ? 1 : size_at(batches.of_queries, dim + 2) / size);
  };
  // Each rank then has all the keys, and one term of their gradient.
  const auto split_queries = [&](std::string name, int dim, std::int64_t size) {
    Factor& factor = rule.factor(std::move(name), size);
    join(factor, dim, false);
    if (key_outputs.size() > 0) factor.reduces();
  };

  const int rank = batches.of_queries.rank();
  for (int dim = 0; dim < rank - 1; ++dim)
    split_both("batch" + std::to_string(dim), dim - rank - 2);
  if (rank > 0) {
    const std::int64_t heads = batches.of_queries.back();
    const std::int64_t key_heads = batches.of_keys.back();
    if (key_heads == heads || (key_heads > 1 && heads > 0)) split_both("heads", -3);
    if (key_heads != heads) split_queries("query heads", -3, heads);
  }
  split_queries("rows", -2, size_at(rule.input("query").shape, -2));
}

void attention_rule(const Arguments& args, Rule& rule) {
  const Batches batches = check_attention(args, rule);
  const TensorSpec& query = rule.input("query");
  const std::int64_t rows = size_at(query.shape, -2);
  output_like(rule, "query", joined(batches.of_queries, {rows, rule.input("value").shape.back()}));
  rule.output(joined(batches.of_queries, {rows, 1}), accumulator_of(query.dtype));
  declare_factors(rule, batches, {});
}

// Gradients have the shapes that their inputs were broadcast to.
void attention_backward_rule(const Arguments& args, Rule& rule) {
  const Batches batches = check_attention(args, rule);
  rule.flops *= 2.5;
  const Shape& query = rule.input("query").shape;
  const Shape& value = rule.input("value").shape;
  const std::int64_t rows = size_at(query, -2);
  const std::int64_t keys = size_at(value, -2);
  output_like(rule, "query", joined(batches.of_queries, {rows, query.back()}));
  output_like(rule, "key", joined(batches.of_keys, {keys, query.back()}));
  output_like(rule, "value", joined(batches.of_keys, {keys, value.back()}));
  if (args.flag("of_mask")) {
    rule.output(joined(batches.of_queries, {rows, keys}),
                accumulator_of(rule.input("query").dtype));
  }
  declare_factors(rule, batches, {1, 2});
}

const bool declared = [] {
  declare(
      "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? "
      "attn_mask=null, "
      "bool is_causal=false, float? scale=null, bool enable_gqa=false) "
      "-> (Tensor output, Saved log_sums)",
      "Batches, heads and query rows split with no movement, and so do query heads within a group "
      "whose key head is replicated. A split along the keys is gathered.",
      attention_rule);
  declare(
      "attention_backward(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor "
      "output, "
      "Tensor log_sums, Tensor grad, bool is_causal, float scale, bool enable_gqa, bool of_mask) "
      "-> Tensor[]",
      "", attention_backward_rule);
  return true;
}();

}  // namespace
}  // namespace tessera
