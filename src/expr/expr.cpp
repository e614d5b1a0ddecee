#include "src/expr/expr.h"

#include <tessera/error.h>

#include "src/expr/composites.h"
#include "src/layout/hash.h"

namespace tessera::expr {
namespace {

std::uint64_t constant_bits(const Node& node) {
  return is_floating(node.type) ? std::bit_cast<std::uint64_t>(node.value.as<double>())
                                : node.value.as<std::int64_t>();
}

std::array<std::uint64_t, 8> fields_of(const Node& node) {
  using U = std::uint64_t;
  return {U(node.prim),    U(node.type),    U(node.stored), U(node.args[0]),
          U(node.args[1]), U(node.args[2]), U(node.slot),   constant_bits(node)};
}

bool is_constant(const Node& node, double value) {
  return node.prim == Prim::constant && node.value.as<double>() == value;
}

Node with_arguments(Node node, const auto& id_of) {
  for (int& arg : node.args) {
    if (arg >= 0) arg = id_of(arg);
  }
  return node;
}

Expr expand(Graph& graph, const Node& node) {
  const Expr x(graph, node.args[0]);
  switch (node.prim) {
    case Prim::gelu_tanh:
      return composites::gelu_tanh(x);
    case Prim::gelu_tanh_slope:
      return composites::gelu_tanh_slope(x);
    case Prim::gelu_erf:
      return composites::gelu_erf(x);
    case Prim::gelu_erf_slope:
      return composites::gelu_erf_slope(x);
    default:
      return graph.add(node);
  }
}

}  // namespace

DType Expr::type() const { return is_number() ? number_.dtype() : graph_->node(id_).type; }

Expr Graph::add(const Node& node) {
  const std::uint64_t hash = mix_all(0, fields_of(node));
  for (auto [found, end] = by_hash_.equal_range(hash); found != end; ++found) {
    if (fields_of(nodes_[found->second]) == fields_of(node)) return {*this, found->second};
  }
  const int id = static_cast<int>(nodes_.size());
  nodes_.push_back(node);
  by_hash_.emplace(hash, id);
  return {*this, id};
}

Expr Graph::load(int slot, DType stored) {
  return add({.prim = Prim::load, .type = compute_type(stored), .stored = stored, .slot = slot});
}

Expr Graph::scalar(int slot, DType type) {
  return add({.prim = Prim::scalar, .type = type, .stored = type, .slot = slot});
}

Expr Graph::constant(Scalar value, DType type) {
  const Scalar typed = is_floating(type) ? Scalar(value.as<double>())
                       : type == i64     ? Scalar(value.as<std::int64_t>())
                                         : Scalar(value.as<bool>());
  return add({.prim = Prim::constant, .type = type, .stored = type, .value = typed});
}

Expr Graph::index(int dim) {
  return add({.prim = Prim::index, .type = i64, .stored = i64, .slot = dim});
}

std::vector<Expr> Graph::import(const Program& program) {
  std::vector<Expr> values;
  values.reserve(program.nodes().size());
  for (const Node& node : program.nodes()) {
    values.push_back(add(with_arguments(node, [&](int arg) { return values[arg].id(); })));
  }
  return values;
}

std::shared_ptr<const Program> Graph::finish(const Exprs& results, std::span<const DType> stored) {
  require(results.size() == stored.size(), "a formula gave {} results for {} outputs",
          results.size(), stored.size());
  std::vector<Result> outputs;
  for (const Expr& result : results) {
    const DType dtype = stored[outputs.size()];
    const Expr value = result.is_number() ? constant(result.number(), compute_type(dtype)) : result;
    outputs.push_back({value.id(), dtype});
  }
  std::vector<bool> is_live(nodes_.size());
  for (const Result& output : outputs) is_live[output.node] = true;
  for (auto id = std::ssize(nodes_) - 1; id >= 0; --id) {
    for (const int arg : nodes_[id].args) {
      if (is_live[id] && arg >= 0) is_live[arg] = true;
    }
  }
  std::vector<int> new_id(nodes_.size());
  std::vector<Node> live;
  for (std::size_t id = 0; id < nodes_.size(); ++id) {
    if (!is_live[id]) continue;
    new_id[id] = static_cast<int>(live.size());
    live.push_back(with_arguments(nodes_[id], [&](int arg) { return new_id[arg]; }));
  }
  for (Result& output : outputs) output.node = new_id[output.node];
  return std::make_shared<const Program>(std::move(live), std::move(outputs));
}

Expr apply(Prim prim, std::initializer_list<Expr> args) {
  const auto is_node = [](const Expr& arg) { return !arg.is_number(); };
  const Expr* any = std::find_if(args.begin(), args.end(), is_node);
  require(any != args.end(), "an expression needs an argument that is not a number");
  Graph& graph = any->graph();

  const Expr* values = args.begin() + (prim == Prim::select ? 1 : 0);
  const Expr* typed = std::find_if(values, args.end(), is_node);
  require(typed != args.end(), "`where` between two numbers has no type: cast the condition");
  const DType type = typed->type();
  const bool compares = prim >= Prim::eq && prim <= Prim::le;
  Node node{.prim = prim, .type = compares ? boolean : type, .stored = compares ? boolean : type};
  for (const Expr* arg = args.begin(); arg != args.end(); ++arg) {
    const DType wanted = arg < values ? boolean : type;
    const Expr value = arg->is_number() ? graph.constant(arg->number(), wanted) : *arg;
    require(value.type() == wanted, "an expression mixes {} with {}", value.type(), wanted);
    node.args[arg - args.begin()] = value.id();
  }
  if (prim == Prim::mul && is_constant(graph.node(node.args[0]), 1)) return {graph, node.args[1]};
  if ((prim == Prim::mul || prim == Prim::div) && is_constant(graph.node(node.args[1]), 1)) {
    return {graph, node.args[0]};
  }
  return graph.add(node);
}

Expr cast(Expr x, DType stored) {
  const Node& from = x.graph().node(x.id());
  const DType type = compute_type(stored);
  // A value that came from a dtype which `stored` holds exactly needs no rounding.
  if (from.type == type && promote(from.stored, stored) == stored) return x;
  return x.graph().add(
      {.prim = Prim::cast, .type = type, .stored = stored, .args = {x.id(), -1, -1}});
}

Expr uniform(Expr seed, Expr stream, Expr position, DType type) {
  return position.graph().add({.prim = Prim::uniform,
                               .type = type,
                               .stored = type,
                               .args = {seed.id(), stream.id(), position.id()}});
}

Program::Program(std::vector<Node> nodes, std::vector<Result> results)
    : nodes_(std::move(nodes)), results_(std::move(results)) {
  for (const Node& node : nodes_) hash_ = mix_all(hash_, fields_of(node));
  for (const Result& result : results_) {
    hash_ = mix(mix(hash_, result.node), static_cast<int>(result.stored));
  }
}

bool Program::loads(int slot) const {
  return std::any_of(nodes_.begin(), nodes_.end(), [&](const Node& node) {
    return node.prim == Prim::load && node.slot == slot;
  });
}

std::shared_ptr<const Program> Program::without_composites() const {
  Graph graph;
  std::vector<Expr> values;
  values.reserve(nodes_.size());
  for (const Node& node : nodes_) {
    values.push_back(
        expand(graph, with_arguments(node, [&](int arg) { return values[arg].id(); })));
  }
  Exprs outputs;
  std::vector<DType> stored;
  for (const Result& result : results_) {
    outputs.push_back(values[result.node]);
    stored.push_back(result.stored);
  }
  return graph.finish(outputs, stored);
}

}  // namespace tessera::expr
