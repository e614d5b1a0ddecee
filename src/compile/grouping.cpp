// Groups grow from the last operation backwards, and each runs where its last member stood.
#include "src/compile/grouping.h"

#include <map>

#include "src/compile/ending.h"
#include "src/ops/formula.h"
#include "strategies/views.h"

namespace tessera::compiler {
namespace {

// A GPU kernel has 4 KiB of arguments, and a gradient has up to twice the arrays of its group.
constexpr std::size_t kMostArrays = 40;
constexpr std::size_t kMostTerms = 256;

bool is_pending(const Spec& spec) { return spec->layout.pending().has_value(); }

bool reads_pending(const Operation& operation) {
  const std::vector<Spec>& eager = operation.plan->chosen.inputs;
  return std::any_of(operation.wanted.begin(), operation.wanted.end(), is_pending) ||
         std::any_of(eager.begin(), eager.end(), is_pending);
}

bool takes_pieces(const Graph& graph, const Operation& operation) {
  const std::string_view name = operation.op->name();
  if (name != "chunk" && name != "split" && name != "split_with_sizes" && name != "narrow" &&
      name != "slice")
    return false;
  const Spec& base = graph.values[operation.operands[0]].spec;
  const Piece piece = piece_of(*operation.args, base->shape, 0);
  return piece.step == 1 && base->layout.split_of(piece.dim) == nullptr &&
         same_spec(base, operation.wanted[0]);
}

bool joins_equal_pieces(const Graph& graph, const Operation& operation) {
  if (operation.op->name() != "cat" || operation.operands.size() > kMostArrays / 2) return false;
  const TensorSpec& whole = *graph.values[operation.results[0]].spec;
  const Shape& shape = operation.wanted[0]->shape;
  return !is_placeholder(shape) &&
         whole.layout.split_of(wrap_dim(operation.args->integer("dim"), whole.rank())) == nullptr &&
         std::all_of(operation.wanted.begin(), operation.wanted.end(),
                     [&](const Spec& each) { return each->shape == shape; });
}

// Its gradient would merge a result and a count for each value, where the eager one moves the
// values.
bool reduces_single_split_values(const Graph& graph, const Operation& reduction) {
  const Value& result = graph.values[reduction.results[0]];
  return result.requires_grad && is_pending(result.spec) &&
         result.spec->numel() == reduction.wanted[0]->numel() &&
         Ending(reduction).statistic_count() > 0;
}

// Layouts that differ only on axes of one rank do.
bool has_same_parts(const TensorSpec& a, const TensorSpec& b) {
  if (!a.layout.has_mesh()) return !b.layout.has_mesh();
  const std::vector<int>& ranks = a.layout.mesh().ranks();
  return std::all_of(ranks.begin(), ranks.end(),
                     [&](int rank) { return a.box(rank) == b.box(rank); });
}

std::string_view reason_to_run_alone(const Operation& operation, Role role) {
  if (operation.is_move()) return {};
  if (operation.is_view()) return "it is a view, which computes nothing";
  if (role != Role::none) return "no pointwise op before it can join it";
  if (is_formula(*operation.op)) return "it keeps a reduction pending";
  if (operation.op->name() == "cat") return "no group can store a piece in its place";
  return "it has a kernel of its own";
}

void add_once(std::vector<Access>& accesses, Access access) {
  if (std::find(accesses.begin(), accesses.end(), access) == accesses.end())
    accesses.push_back(std::move(access));
}

class Grouper {
 public:
  explicit Grouper(const Graph& graph)
      : graph_(graph), links_(graph), group_of_(graph.operations.size()) {
    for (const Operation& operation : graph.operations) roles_.push_back(role_of(graph, operation));
  }

  std::vector<Group> run() {
    for (int index = static_cast<int>(roles_.size()) - 1; index >= 0; --index) {
      std::string_view obstacle;
      if (roles_[index] == Role::pointwise || roles_[index] == Role::piece) {
        if (const int reader = first_reader(index); reader >= 0) {
          obstacle = join(index, reader);
          if (obstacle.empty()) continue;
        }
      }
      start(index, obstacle);
    }
    std::vector<Group> groups;
    for (auto& [position, draft] : drafts_)
      groups.push_back(finish(position, std::move(draft.group)));
    return groups;
  }

 private:
  struct Draft {
    std::size_t arrays() const { return loads.size() + stores; }

    Group group;
    // What it reads from outside, so far.
    std::vector<Access> loads = {};
    std::size_t stores = 0;
    std::size_t terms = 0;
    bool reduces = false;
  };

  const Value& value(int id) const { return graph_.values[id]; }

  bool is_stored(int id, int position) const {
    const std::vector<Use>& uses = links_.uses[id];
    return value(id).is_held || std::any_of(uses.begin(), uses.end(), [&](const Use& use) {
             return group_of_[use.operation] != position;
           });
  }

  void add_loads(std::vector<Access>& loads, const Operation& operation,
                 const Access& result) const {
    for (int operand = 0; operand < std::ssize(operation.operands); ++operand) {
      if (!operation.is_like(operand))
        add_once(loads, operand_access(graph_, operation, operand, result));
    }
  }

  void start(int index, std::string_view obstacle) {
    const Operation& operation = graph_.operations[index];
    const Role role = roles_[index];
    group_of_[index] = index;
    Draft& draft = drafts_[index] = {.group = {.members = {index}, .reason = obstacle}};
    if (role == Role::none || role == Role::piece) return;
    const int result = operation.results[0];
    // The planner tries the result's placements on the domain, so that must have its dtype.
    const TensorSpec& walked =
        *(role == Role::pointwise ? value(result).spec : operation.wanted[0]);
    draft.group.domain =
        make_spec(walked.shape, value(result).spec->dtype, walked.layout, walked.device);
    if (role == Role::pointwise) draft.group.order = value(result).strides;
    draft.reduces = role == Role::reduction;
    draft.stores = role == Role::cat ? operation.operands.size() : 1;
    add_loads(draft.loads, operation, {result, Dims(draft.group.domain->shape.size())});
  }

  // Why a reader cannot take a value from a register; empty if it can.
  std::string_view obstacle_to(int id, const Use& use) const {
    const Operation& reader = graph_.operations[use.operation];
    const Spec& wanted = reader.wanted[use.operand];
    if (!same_spec(value(id).spec, wanted) &&
        (roles_[use.operation] != Role::reduction || !has_same_parts(*value(id).spec, *wanted)))
      return "its reader needs it in another layout";
    if (roles_[use.operation] == Role::pointwise &&
        value(id).spec->shape != value(reader.results[0]).spec->shape)
      return "its reader broadcasts it, and it is computed only once";
    return {};
  }

  // Whether the group at `early` can wait, and become part of the one at `late`.
  bool can_merge(int early, int late) const {
    const Draft& a = drafts_.at(early);
    const Draft& b = drafts_.at(late);
    const Spec& domain = b.group.domain;
    if (!a.group.domain || !domain || a.reduces || b.reduces || a.group.order != b.group.order ||
        a.group.domain->shape != domain->shape || a.group.domain->layout != domain->layout ||
        a.arrays() + b.arrays() > kMostArrays || a.terms + b.terms > kMostTerms) {
      return false;
    }
    for (const int member : a.group.members) {
      for (const int id : graph_.operations[member].results) {
        for (const Use& use : links_.uses[id]) {
          const int reader = group_of_[use.operation];
          if (reader == early || reader > late) continue;
          if (reader != late || roles_[member] != Role::pointwise ||
              roles_[use.operation] == Role::piece || !obstacle_to(id, use).empty())
            return false;
        }
      }
    }
    return true;
  }

  void merge(int early, int late) {
    Draft from = std::move(drafts_.extract(early).mapped());
    Draft& into = drafts_.at(late);
    for (const int member : from.group.members)
      group_of_[into.group.members.emplace_back(member)] = late;
    std::erase_if(into.loads, [&](const Access& load) {
      return links_.maker[load.value] >= 0 && group_of_[links_.maker[load.value]] == late;
    });
    for (Access& load : from.loads) add_once(into.loads, std::move(load));
    into.stores += from.stores;
    into.terms += from.terms;
  }

  // The first group that reads an operation's results, after merging those that can be; or -1.
  int first_reader(int index) {
    std::vector<int> readers;
    for (const int id : graph_.operations[index].results) {
      for (const Use& use : links_.uses[id]) readers.push_back(group_of_[use.operation]);
    }
    if (readers.empty()) return -1;
    std::sort(readers.begin(), readers.end());
    int first = readers[0];
    for (const int next : readers) {
      if (next == first) continue;
      if (!can_merge(first, next)) break;
      merge(std::exchange(first, next), next);
    }
    return first;
  }

  // Adds an operation to a group, or says why it cannot.
  std::string_view join(int index, int position) {
    const Operation& operation = graph_.operations[index];
    Draft& draft = drafts_.at(position);
    if (!draft.group.domain) return "its first reader is not pointwise";
    bool stores = false;
    for (const int id : operation.results) {
      stores |= is_stored(id, position);
      for (const Use& use : links_.uses[id]) {
        if (group_of_[use.operation] == position && !obstacle_to(id, use).empty())
          return obstacle_to(id, use);
      }
    }
    const Value& result = value(operation.results[0]);
    const bool is_piece = roles_[index] == Role::piece;
    if (is_piece || result.spec->shape != draft.group.domain->shape) {
      if (stores) return "one reader takes pieces of it, and another needs it whole";
      if (!is_piece &&
          reads_positions(*program_of(*operation.op, *operation.args, *operation.plan)))
        return "its reader takes pieces of it, and its values depend on their positions";
    }
    if (stores && draft.reduces) return "it is both reduced and needed whole";
    if (stores && result.strides != draft.group.order)
      return "it lies in memory in another order than its reader";

    std::vector<Access> loads;
    std::size_t terms = draft.terms;
    for (const Access& load : draft.loads) {
      if (links_.maker[load.value] != index) {
        add_once(loads, load);
      } else {
        add_loads(loads, operation, load);
        ++terms;
      }
    }
    if (loads.size() + draft.stores + (stores ? 1 : 0) > kMostArrays || terms > kMostTerms)
      return "its reader's group is full";
    draft.loads = std::move(loads);
    draft.terms = terms;
    draft.stores += stores ? 1 : 0;
    group_of_[draft.group.members.emplace_back(index)] = position;
    return {};
  }

  Group finish(int position, Group group) const {
    std::sort(group.members.begin(), group.members.end());
    for (const int member : group.members) {
      for (const int id : graph_.operations[member].results) {
        if (is_stored(id, position)) group.outputs.push_back(id);
      }
    }
    if (group.members.size() == 1 && roles_[position] != Role::pointwise) {
      group.domain = nullptr;
      group.reason = reason_to_run_alone(graph_.operations[position], roles_[position]);
    }
    return group;
  }

  const Graph& graph_;
  const Links links_;
  std::vector<Role> roles_;
  // A group is known by its position, which is its last member.
  std::vector<int> group_of_;
  std::map<int, Draft> drafts_;
};

}  // namespace

bool reads_positions(const expr::Program& program) {
  return std::any_of(program.nodes().begin(), program.nodes().end(),
                     [](const expr::Node& node) { return node.prim == expr::Prim::index; });
}

Role role_of(const Graph& graph, const Operation& operation) {
  if (operation.is_move() || reads_pending(operation)) return Role::none;
  if (is_formula(*operation.op)) return Role::pointwise;
  if (takes_pieces(graph, operation)) return Role::piece;
  if (joins_equal_pieces(graph, operation)) return Role::cat;
  return Ending::suits(operation) && !reduces_single_split_values(graph, operation)
             ? Role::reduction
             : Role::none;
}

Access operand_access(const Graph& graph, const Operation& operation, int operand,
                      const Access& result) {
  Access access{operation.operands[operand], result.start};
  const Shape& shape = graph.values[access.value].spec->shape;
  if (operation.is_view()) {
    const auto index = std::find(operation.results.begin(), operation.results.end(), result.value) -
                       operation.results.begin();
    const Piece piece = piece_of(*operation.args, shape, static_cast<int>(index));
    access.start[piece.dim] += piece.start;
  }
  const int missing = access.start.rank() - shape.rank();
  for (int dim = 0; dim < access.start.rank(); ++dim) {
    if (dim < missing || shape[dim - missing] == 1) access.start[dim] = 0;
  }
  return access;
}

std::vector<int> Group::with_lead() const {
  std::vector<int> all = members;
  if (lead >= 0) all.insert(all.begin(), lead);
  return all;
}

std::vector<Group> form_groups(const Graph& graph) { return Grouper(graph).run(); }

}  // namespace tessera::compiler
