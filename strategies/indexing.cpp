#include "strategies/catalog.h"

namespace tessera {
namespace {

// A tensor of a call, which may be an operand, the result, or both.
struct Role {
  int operand = -1;
  bool is_result = false;
  int rank = 0;
  // Another operand that lies in the same way.
  int twin = -1;

  void join(Factor& factor, int dim) const {
    if (dim >= rank) return;
    factor.input(operand, dim).input(twin, dim);
    if (is_result) factor.output(0, dim);
  }
};

// Every op here pairs the elements of a table with those that indices pick from it, and either
// copies them out of the table or adds them to it. So an op and its gradient share their factors.
class Lookup {
 public:
  // With an argument `src`, the op adds that to the table, or to `total` in its place.
  Lookup(Rule& rule, std::string_view table_name, std::string_view index_name)
      : rule_(rule),
        table_(rule.input(table_name)),
        index_(rule.input(index_name)),
        table_operand_(rule.args.operand(table_name)),
        index_operand_(rule.args.operand(index_name)) {
    require(index_.dtype == i64 || index_.dtype == i32, "'{}' must hold i64 or i32 indices, got {}",
            index_name, index_.dtype);
  }

  const Shape& table_shape() const { return table_.shape; }
  const Shape& index_shape() const { return index_.shape; }

  void declare_result(const Shape& picked_shape) {
    const bool adds = rule_.args.has("src");
    if (adds) {
      const TensorSpec& src = rule_.input("src");
      require(src.shape == picked_shape, "'src' has shape {}, but 'index' picks {}", src.shape,
              picked_shape);
      require(src.dtype == table_.dtype, "'src' is {} but 'input' is {}: convert one with to()",
              src.dtype, table_.dtype);
    }
    rule_.output(adds ? table_.shape : picked_shape, table_.dtype);
    table_role_ = {table_operand_, adds, table_.rank(), rule_.args.operand("total")};
    picked_role_ = {rule_.args.operand("src"), !adds, picked_shape.rank()};
  }

  // The dimension that indices point into. Each rank serves those that it owns.
  void indexed(int dim) {
    if (table_.rank() == 0) return;
    Factor& factor = rule_.factor("table", table_.shape[dim]);
    table_role_.join(factor, dim);
    if (!table_role_.is_result) factor.reduces(pending());
  }

  // A dimension along which the indices are listed, and that the table lacks.
  void listed(int index_dim, int picked_dim) {
    if (index_.rank() == 0 || picked_role_.rank == 0) return;
    Factor& factor = rule_.factor(fmt::format("index{}", index_dim), index_.shape[index_dim]);
    picked_role_.join(factor.input(index_operand_, index_dim), picked_dim);
    if (!table_role_.is_result) return;
    factor.reduces(pending()).adds(table_role_.twin);
    if (rule_.args.parameter_of(table_operand_).type != ParameterType::like) {
      factor.adds(table_operand_);
    }
  }

  // A dimension of both the table and what is picked.
  Factor& shared(int table_dim, int picked_dim) {
    Factor& factor = rule_.factor(fmt::format("dim{}", table_dim), table_.shape[table_dim]);
    table_role_.join(factor, table_dim);
    picked_role_.join(factor, picked_dim);
    return factor;
  }

 private:
  Placement pending() const { return Partial(table_.dtype == boolean ? Reduce::any : Reduce::sum); }

  Rule& rule_;
  const TensorSpec& table_;
  const TensorSpec& index_;
  int table_operand_;
  int index_operand_;
  Role table_role_;
  Role picked_role_;
};

void embedding_rule(const Arguments& args, Rule& rule) {
  Lookup lookup(rule, "weight", "input");
  const Shape& table = lookup.table_shape();
  require(table.rank() == 2, "'weight' must be a matrix with a row for each index, got shape {}",
          table);
  if (args.has("padding_idx")) {
    const std::int64_t row = args.integer("padding_idx");
    require(row >= -table[0] && row < table[0], "padding_idx {} is not one of the {} rows", row,
            table[0]);
  }
  Shape picked = lookup.index_shape();
  picked.push_back(table[1]);
  lookup.declare_result(picked);
  for (int dim = 0; dim + 1 < picked.rank(); ++dim) lookup.listed(dim, dim);
  lookup.shared(1, picked.rank() - 1);
  lookup.indexed(0);
}

void index_select_rule(const Arguments& args, Rule& rule) {
  Lookup lookup(rule, "input", "index");
  const Shape& index = lookup.index_shape();
  Shape picked = lookup.table_shape();
  const int dim = wrap_dim(args.integer("dim"), picked.rank());
  require(index.rank() <= 1, "'index' must be a vector, got shape {}", index);
  require(picked.rank() > 0 || index.numel() == 1, "a 0-d input takes one index, got {}",
          index.numel());
  if (picked.rank() > 0) picked[dim] = index.numel();
  lookup.declare_result(picked);
  for (int other = 0; other < picked.rank(); ++other) {
    if (other != dim) lookup.shared(other, other);
  }
  lookup.listed(0, dim);
  lookup.indexed(dim);
}

void gather_rule(const Arguments& args, Rule& rule) {
  Lookup lookup(rule, "input", "index");
  const Shape& table = lookup.table_shape();
  const Shape& index = lookup.index_shape();
  const int dim = wrap_dim(args.integer("dim"), table.rank());
  require(std::max(index.rank(), 1) == std::max(table.rank(), 1),
          "'index' must have as many dimensions as 'input', got shapes {} and {}", index, table);
  lookup.declare_result(index);
  for (int other = 0; other < table.rank(); ++other) {
    if (other == dim) continue;
    require(index[other] <= table[other],
            "'index' may be larger than 'input' only in dimension {}, got shapes {} and {}", dim,
            index, table);
    lookup.shared(other, other).input(args.operand("index"), other);
  }
  lookup.listed(dim, dim);
  lookup.indexed(dim);
}

constexpr std::string_view kLookupSharding =
    "Splits any dimension. A table split along the indexed one stays in place and gives a pending "
    "sum.";

const bool declared = [] {
  declare("embedding(Tensor input, Tensor weight, int? padding_idx=null) -> Tensor",
          kLookupSharding, embedding_rule);
  declare("index_select(Tensor input, int dim, Tensor index) -> Tensor", kLookupSharding,
          index_select_rule);
  declare("gather(Tensor input, int dim, Tensor index) -> Tensor", kLookupSharding, gather_rule);
  declare("scatter_add(Tensor input, int dim, Tensor index, Tensor src) -> Tensor",
          "Splits any dimension. Each rank adds what falls in its part of the input; indices split "
          "along `dim` give a pending sum.",
          gather_rule);

  declare(
      "embedding_backward(Tensor input, Like weight, int? padding_idx, Tensor src, Tensor? total) "
      "-> Tensor",
      "", embedding_rule);
  declare("index_select_backward(Like input, int dim, Tensor index, Tensor src) -> Tensor", "",
          index_select_rule);
  declare("gather_backward(Like input, int dim, Tensor index, Tensor src) -> Tensor", "",
          gather_rule);
  return true;
}();

}  // namespace
}  // namespace tessera
