#include "src/compile/view_lifting.h"

#include <map>
#include <set>

#include "src/compile/ending.h"
#include "src/compile/grouping.h"
#include "src/dispatch/views.h"
#include "src/ops/formula.h"
#include "strategies/views.h"

namespace tessera::compiler {
namespace {

// Each view plans its chain again, so this bounds the time that a graph with many of them takes.
constexpr std::size_t kMostOps = 64;

enum class Kind : std::uint8_t { none, regroups, permutes, slices, selects };

// Pieces with step 1 join groups as they are.
Kind kind_of(const Operation& operation) {
  if (!operation.is_view()) return Kind::none;
  const std::string_view name = operation.op->name();
  if (name == "transpose" || name == "permute") return Kind::permutes;
  if (name == "select") return Kind::selects;
  if (name == "slice") return operation.args->integer("step") > 1 ? Kind::slices : Kind::none;
  const bool regroups =
      name == "reshape" || name == "flatten" || name == "squeeze" || name == "unsqueeze";
  return regroups ? Kind::regroups : Kind::none;
}

bool is_local(const Plan& plan) {
  return !plan.chosen.communicates() && !plan.moves_view && plan.chosen.new_pending == 0;
}

// The same call on values of the graph, which has no data.
Call call_on(const Graph& graph, const Operation& operation) {
  Call call(*operation.op);
  call.args = *operation.args;
  for (const int id : operation.operands)
    call.operands.emplace_back(like(graph.values[id].spec)).impl().strides =
        graph.values[id].strides;
  return call;
}

// Whether it can run on its operands where they lie.
bool plan_again(const Call& call, Operation& operation) {
  Inputs inputs;
  for (const Tensor& operand : call.operands) inputs.push_back(&operand.impl());
  operation.plan = find_plan(call, inputs);
  operation.wanted = operation.plan->chosen.inputs;
  return is_local(*operation.plan);
}

// Takes of a chain's inputs what one view takes of its result. An input that is broadcast stays so.
class InputViews {
 public:
  InputViews(Graph& graph, const Operation& view)
      : graph_(graph),
        view_(view),
        whole_(graph.values[view.operands[0]].spec->shape),
        seen_(graph.values[view.results[0]].spec->shape) {}

  // -1 if that needs a copy.
  int view_of(int id) {
    const auto [entry, is_new] = known_.try_emplace(id, -1);
    if (is_new) entry->second = find(id);
    return entry->second;
  }

  // The views that were added since the last call.
  std::vector<Operation> take() { return std::exchange(added_, {}); }

 private:
  int find(int id) {
    const Shape own = graph_.values[id].spec->shape;
    if (own.empty()) return id;
    if (graph_.values[id].spec->layout.pending()) return -1;
    if (own == whole_) return add(view_, id);
    Shape padded(whole_.size() - own.size(), 1);
    padded.append(own.begin(), own.end());
    const Kind kind = kind_of(view_);
    if (kind == Kind::regroups) return regrouped(id, padded);
    if (kind != Kind::permutes) {
      const int dim = piece_of(*view_.args, whole_, 0).dim;
      if (padded[dim] == 1 && kind == Kind::slices) return id;
      if (padded[dim] == 1) {
        std::rotate(padded.begin() + dim, padded.begin() + dim + 1, padded.end());
        padded.pop_back();
        return reshaped(id, padded);
      }
    }
    const int aligned = reshaped(id, padded);
    return aligned < 0 ? -1 : add(view_, aligned);
  }

  int regrouped(int id, const Shape& padded) {
    const std::optional<Array> spread =
        Array::without_data(padded, row_major_strides(padded), f32, Device::cpu)
            .broadcast_to(whole_)
            .view(seen_);
    if (!spread) return -1;
    Shape shape = seen_;
    for (int dim = 0; dim < shape.rank(); ++dim) {
      if (spread->stride(dim) == 0) shape[dim] = 1;
    }
    return reshaped(id, shape);
  }

  int reshaped(int id, const Shape& shape) {
    if (graph_.values[id].spec->shape == shape) return id;
    Operation reshape = view_;
    reshape.op = &find_op("reshape");
    reshape.args.emplace(reshape.op->schema());
    reshape.args->add_tensors(1);
    reshape.args->add_integers(shape);
    return add(std::move(reshape), id);
  }

  int add(Operation view, int id) {
    view.operands = {id};
    const Call call = call_on(graph_, view);
    if (!plan_again(call, view)) return -1;
    const Spec& spec = view.plan->chosen.outputs[0];
    const std::optional<Array> array =
        view_on_one_rank(call, call.operands[0].impl(), spec->shape, 0);
    if (!array) return -1;
    view.results = {graph_.add({.spec = spec,
                                .strides = array->is_contiguous() ? Dims() : array->strides(),
                                .requires_grad = graph_.values[id].requires_grad,
                                .is_view = true})};
    return added_.emplace_back(std::move(view)).results[0];
  }

  Graph& graph_;
  const Operation& view_;
  const Shape whole_;
  const Shape seen_;
  std::map<int, int> known_;
  std::vector<Operation> added_;
};

class Lifter {
 public:
  explicit Lifter(Graph& graph) : graph_(graph), links_(graph), before_(graph.operations.size()) {}

  void run() {
    std::vector<bool> is_lifted(before_.size());
    for (std::size_t index = 0; index < before_.size(); ++index) {
      const Operation& view = graph_.operations[index];
      is_lifted[index] = kind_of(view) != Kind::none && cuts_chain(view) && lift(view);
    }
    std::vector<Operation> operations;
    for (std::size_t index = 0; index < before_.size(); ++index) {
      std::move(before_[index].begin(), before_[index].end(), std::back_inserter(operations));
      if (!is_lifted[index]) operations.push_back(std::move(graph_.operations[index]));
    }
    graph_.operations = std::move(operations);
  }

 private:
  const Value& value(int id) const { return graph_.values[id]; }

  // Whether, after any further views, an op reads it that could share a group with its maker.
  bool cuts_chain(const Operation& first) const {
    const Operation* view = &first;
    for (std::size_t count = 0; count < kMostOps && !value(view->results[0]).is_held; ++count) {
      const int id = view->results[0];
      const Operation& reader = graph_.operations[links_.uses[id][0].operation];
      if (reader.is_move()) return false;
      if (is_formula(*reader.op))
        return value(reader.results[0]).spec->shape == value(id).spec->shape;
      if (kind_of(reader) == Kind::none) return reader.op->name() == "cat" || Ending::suits(reader);
      view = &reader;
    }
    return false;
  }

  // Whether the op takes a part of an operand whose gradient then has to be gathered. Behind a view
  // that would be done for this term alone, and not for the sum of all.
  bool gathers_gradient(const Operation& operation) const {
    for (std::size_t i = 0; i < operation.operands.size(); ++i) {
      const Value& operand = value(operation.operands[i]);
      if (operand.requires_grad &&
          estimate_redistribution(*operation.wanted[i], *operand.spec).collectives > 0)
        return true;
    }
    return false;
  }

  bool can_take_other_shape(const Operation& operation) const {
    if (role_of(graph_, operation) != Role::pointwise) return false;
    const std::vector<bool>& is_like = operation.plan->is_like;
    return is_local(*operation.plan) && !gathers_gradient(operation) &&
           std::count(is_like.begin(), is_like.end(), true) == 0 &&
           !reads_positions(*program_of(*operation.op, *operation.args, *operation.plan));
  }

  // The pointwise ops that serve only to make a view's operand, which has no other reader.
  std::set<int> chain_behind(int end) const {
    std::set<int> chain;
    const TensorSpec& made = *value(end).spec;
    for (std::set<int> next = {links_.maker[end]}; !next.empty() && chain.size() < kMostOps;) {
      const int index = next.extract(std::prev(next.end())).value();
      if (index < 0) break;
      const Operation& operation = graph_.operations[index];
      const int id = operation.results[0];
      const std::vector<Use>& uses = links_.uses[id];
      const auto is_inside = [&](const Use& use) { return chain.contains(use.operation); };
      if (value(id).is_held || value(id).spec->shape != made.shape ||
          value(id).spec->layout != made.layout ||
          !(id == end ? uses.size() == 1 : std::all_of(uses.begin(), uses.end(), is_inside)) ||
          !can_take_other_shape(operation))
        continue;
      chain.insert(index);
      for (const int operand : operation.operands) next.insert(links_.maker[operand]);
    }
    return chain;
  }

  bool lift(const Operation& view) {
    const int end = view.operands[0];
    const int result = view.results[0];
    const Value seen = value(result);
    // 0-d tensors promote as numbers do.
    if (!is_local(*view.plan) || value(end).spec->rank() == 0 || seen.spec->rank() == 0 ||
        seen.spec->numel() == 0 || seen.requires_grad != value(end).requires_grad)
      return false;

    InputViews inputs(graph_, view);
    // For each result in the chain: what stands for it, as the view sees it.
    std::map<int, int> renamed;
    std::map<int, std::vector<Operation>> rewritten;
    for (const int index : chain_behind(end)) {
      Operation operation = graph_.operations[index];
      for (int& id : operation.operands) {
        id = renamed.contains(id) ? renamed[id] : inputs.view_of(id);
        if (id < 0) return false;
      }
      if (!plan_again(call_on(graph_, operation), operation)) return false;
      const Spec& spec = operation.plan->chosen.outputs[0];
      int& id = operation.results[0];
      if (spec->shape != seen.spec->shape || spec->layout != seen.spec->layout ||
          spec->dtype != value(id).spec->dtype)
        return false;
      const int made = graph_.add({.spec = spec,
                                   .strides = dense_strides(seen.strides, spec->shape),
                                   .requires_grad = value(id).requires_grad});
      renamed[std::exchange(id, made)] = made;
      (rewritten[index] = inputs.take()).push_back(std::move(operation));
    }
    if (rewritten.empty()) return false;
    graph_.values[result] = value(renamed[end]);
    rewritten.rbegin()->second.back().results = {result};
    for (auto& [index, operations] : rewritten) commit(index, std::move(operations), renamed);
    return true;
  }

  // Puts the last of `operations` in the place of another, and the views for it in front.
  void commit(int index, std::vector<Operation> operations, const std::map<int, int>& renamed) {
    links_.maker.resize(graph_.values.size(), -1);
    links_.uses.resize(graph_.values.size());
    Operation& operation = graph_.operations[index];
    // Inputs may now be read by views that the links do not show, so no later chain takes them in.
    for (const int id : operation.operands) {
      if (!renamed.contains(id)) links_.maker[id] = -1;
    }
    operation = std::move(operations.back());
    operations.pop_back();
    std::move(operations.begin(), operations.end(), std::back_inserter(before_[index]));
    links_.maker[operation.results[0]] = index;
    for (int operand = 0; operand < std::ssize(operation.operands); ++operand)
      links_.uses[operation.operands[operand]].push_back({index, operand});
  }

  Graph& graph_;
  Links links_;
  // For each operation: the views that were added for it.
  std::vector<std::vector<Operation>> before_;
};

}  // namespace

void lift_views(Graph& graph) { Lifter(graph).run(); }

}  // namespace tessera::compiler
