#include "src/compile/folding.h"

#include "src/ops/epilogue.h"

namespace tessera::compiler {
namespace {

using Step = Schedule::Step;

// A junction holds the gradients of this many products until all have come.
constexpr std::size_t kMostProducts = 4;

// A schedule, with the step of each operation.
struct Steps {
  explicit Steps(Schedule& schedule)
      : graph(schedule.graph), links(graph), of(graph.operations.size()) {
    for (Step& step : schedule.steps) {
      for (const int member : step.group.with_lead()) of[member] = &step;
    }
  }

  // The group that stores a value, or null.
  Step* group_that_makes(int id) const {
    const int maker = links.maker[id];
    const bool is_grouped = maker >= 0 && of[maker]->group.domain && of[maker]->group.lead != maker;
    return is_grouped ? of[maker] : nullptr;
  }

  // Whether it has nothing to wait for from other ranks.
  bool is_local(const Operation& operation) const {
    return operation.traffic.collectives == 0 &&
           std::none_of(operation.operands.begin(), operation.operands.end(), [&](int id) {
             return graph.values[id].spec->layout.pending().has_value();
           });
  }

  // Whether a group can take its domain block by block.
  bool can_follow(const Group& group) const {
    return group.domain && group.order.empty() &&
           std::all_of(group.members.begin(), group.members.end(), [&](int member) {
             const Operation& operation = graph.operations[member];
             return is_formula(*operation.op) && operation.traffic.collectives == 0;
           });
  }

  Graph& graph;
  const Links links;
  std::vector<Step*> of;
};

// A group of one op would otherwise run as that op.
std::shared_ptr<const Fusion> fusion_of(const Graph& graph, const Step& step) {
  return step.fusion ? step.fusion : std::make_shared<const Fusion>(graph, step.group);
}

bool can_lead(const Steps& steps, int id, const Step& step) {
  const int maker = steps.links.maker[id];
  if (maker < 0) return false;
  const Operation& operation = steps.graph.operations[maker];
  const TensorSpec& made = *steps.graph.values[id].spec;
  const std::vector<Use>& uses = steps.links.uses[id];
  return !operation.is_move() && KernelWithEpilogue::of(*operation.op) != nullptr &&
         steps.is_local(operation) && made.shape == step.group.domain->shape &&
         made.layout == step.group.domain->layout &&
         std::all_of(uses.begin(), uses.end(),
                     [&](const Use& use) { return steps.of[use.operation] == &step; });
}

// Whether the cat is all that needs a piece in memory.
bool has_no_other_need(const Steps& steps, int id) {
  const Step* maker = steps.group_that_makes(id);
  // The results of a lead are row-major.
  if (maker == nullptr || maker->group.lead >= 0 || steps.graph.values[id].is_held) return false;
  const std::vector<Use>& uses = steps.links.uses[id];
  const auto is_outside = [&](const Use& use) { return steps.of[use.operation] != maker; };
  const auto first = std::find_if(uses.begin(), uses.end(), is_outside);
  return std::none_of(first + 1, uses.end(), is_outside);
}

void choose_homes(const Steps& steps, const Operation& cat, Step& step) {
  Graph& graph = steps.graph;
  const TensorSpec& whole = *graph.values[cat.results[0]].spec;
  const int dim = wrap_dim(cat.args->integer("dim"), whole.rank());
  if (whole.numel() == 0 || whole.layout.split_of(dim) != nullptr || whole.layout.pending()) return;
  std::int64_t start = 0;
  for (std::size_t i = 0; i < cat.operands.size(); ++i) {
    const int id = cat.operands[i];
    Value& piece = graph.values[id];
    if (piece.spec->numel() == 0) continue;
    if (same_spec(piece.spec, cat.wanted[i]) && piece.spec->dtype == whole.dtype &&
        has_no_other_need(steps, id)) {
      Step& maker = *steps.group_that_makes(id);
      maker.fusion = fusion_of(graph, maker);
      piece.home = {cat.results[0], dim, start};
      step.is_assembled = true;
    }
    start += piece.spec->shape[dim];
  }
}

// The factors of a product that can leave the gradient of the value `id` to a junction.
std::optional<Factors> factors_for_junction(const Steps& steps, int id, const Use& use) {
  const Graph& graph = steps.graph;
  const Operation& operation = graph.operations[use.operation];
  const std::optional<Factors> factors = Factors::of(graph, operation);
  if (!factors || factors->rows != use.operand || !steps.is_local(operation) ||
      !graph.values[operation.results[0]].requires_grad ||
      !same_spec(graph.values[id].spec, operation.wanted[use.operand]))
    return std::nullopt;
  const Value& matrix = graph.values[operation.operands[factors->matrix]];
  // The gradient reads the matrix as it is given, and might then make a pending term.
  const Layout& given = matrix.spec->layout;
  if (given.has_mesh() && given != operation.wanted[factors->matrix]->layout) return std::nullopt;
  // Only a node that makes both gradients gives a transposed parameter its own in the right order.
  const bool is_reordered = !factors->is_transposed && !matrix.strides.empty();
  return is_reordered && matrix.requires_grad ? std::nullopt : factors;
}

const Layout& layout_made_by(const Graph& graph, int operation) {
  return graph.values[graph.operations[operation].results[0]].spec->layout;
}

// `products` are all that read the value.
Junction::Onward onward_from(const Steps& steps, int id, const std::vector<int>& products) {
  const Graph& graph = steps.graph;
  Step* maker = steps.group_that_makes(id);
  const int last_dim = graph.values[id].spec->rank() - 1;
  const bool is_pending = layout_made_by(graph, products[0]).split_of(last_dim) != nullptr;
  if (maker == nullptr || graph.values[id].is_held || is_pending || !steps.can_follow(maker->group))
    return Junction::Onward::delivered;
  const std::shared_ptr<const Fusion> fusion = fusion_of(graph, *maker);
  if (!std::has_single_bit(fusion->differentiable)) return Junction::Onward::delivered;
  const Fusion::Gradient& gradient = fusion->gradient({.seeds = fusion->differentiable});
  if (!gradient.pass) return Junction::Onward::delivered;
  maker->fusion = fusion;
  const bool hands_on = std::any_of(gradient.parts.begin(), gradient.parts.end(),
                                    [](const auto& part) { return part.seed >= 0; });
  return hands_on ? Junction::Onward::kept : Junction::Onward::consumed;
}

}  // namespace

void choose_leads(Schedule& schedule) {
  const Steps steps(schedule);
  for (Step& step : schedule.steps) {
    if (step.group.members.empty() || !steps.can_follow(step.group)) continue;
    int& lead = step.group.lead;
    for (const int member : step.group.members) {
      for (const int id : steps.graph.operations[member].operands) {
        if (steps.links.maker[id] > lead && can_lead(steps, id, step)) lead = steps.links.maker[id];
      }
    }
    if (lead >= 0) steps.of[lead]->group.members.clear();
  }
  std::erase_if(schedule.steps, [](const Step& step) { return step.group.members.empty(); });
}

void choose_homes(Schedule& schedule) {
  const Steps steps(schedule);
  for (Step& step : schedule.steps) {
    const Operation& first = steps.graph.operations[step.group.members[0]];
    if (!step.group.domain && !first.is_move() && first.op->name() == "cat" &&
        steps.is_local(first))
      choose_homes(steps, first, step);
  }
}

void choose_junctions(Schedule& schedule) {
  const Steps steps(schedule);
  Graph& graph = schedule.graph;
  for (int id = 0; id < std::ssize(graph.values); ++id) {
    if (!graph.values[id].requires_grad) continue;
    // Terms are added where they are made, so all must be laid out alike.
    std::vector<std::vector<int>> teams;
    for (const Use& use : steps.links.uses[id]) {
      if (!factors_for_junction(steps, id, use)) continue;
      if (teams.empty() || teams.back().size() == kMostProducts ||
          layout_made_by(graph, teams.back()[0]).placements() !=
              layout_made_by(graph, use.operation).placements())
        teams.emplace_back();
      teams.back().push_back(use.operation);
    }
    for (const std::vector<int>& team : teams) {
      const Junction::Onward onward = team.size() == steps.links.uses[id].size()
                                          ? onward_from(steps, id, team)
                                          : Junction::Onward::delivered;
      if (team.size() == 1 && onward == Junction::Onward::delivered) continue;
      for (const int product : team)
        graph.operations[product].junction = static_cast<int>(schedule.junctions.size());
      schedule.junctions.push_back(onward);
    }
  }
}

}  // namespace tessera::compiler
