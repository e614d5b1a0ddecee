#include "src/compile/placement.h"

#include <map>

#include "src/autograd/buffer.h"
#include "src/compile/moves.h"
#include "src/layout/hash.h"
#include "src/ops/formula.h"
#include "strategies/catalog.h"

namespace tessera::compiler {
namespace {

// These keep the first call short: the candidates tried for one op, the ops walked in all trials,
// and the plans searched for.
constexpr int kMostAlternatives = 4;
constexpr std::size_t kMostWalked = 20'000;
constexpr std::size_t kMostSearches = 128;

bool same_specs(const std::vector<Spec>& a, const std::vector<Spec>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), same_spec);
}

// An operand's gradient as an op makes it. Where ranks share the op's work and each has the whole
// operand, each makes one term.
Spec gradient_made_for(const Candidate& chosen, int operand) {
  const TensorSpec& wanted = *chosen.inputs[operand];
  Layout layout = wanted.layout.resolved();
  for (int axis = 0; axis < std::ssize(layout.placements()); ++axis) {
    const auto is_split = [&](const Spec& spec) {
      return spec->layout.placements()[axis].is_shard();
    };
    if (wanted.layout.placements()[axis].is_replicate() &&
        (std::any_of(chosen.inputs.begin(), chosen.inputs.end(), is_split) ||
         std::any_of(chosen.outputs.begin(), chosen.outputs.end(), is_split)))
      layout = layout.with(axis, Partial());
  }
  return make_accumulating_spec(wanted.shape, wanted.dtype, layout, wanted.device);
}

Spec resolved(const TensorSpec& spec) { return with_layout(spec, spec.layout.resolved()); }

// Whether the eager op finds a resolved copy in place of a pending operand.
bool finds_resolved(const Graph& graph, const Operation& operation, std::size_t operand) {
  return !operation.is_move() && graph.values[operation.operands[operand]].spec->layout.pending() &&
         !operation.plan->given[operand]->layout.pending();
}

class Placer {
 public:
  explicit Placer(Graph& graph)
      : graph_(graph), picks_(graph.operations.size()), eager_copies_(graph.values.size()) {
    for (const Operation& operation : graph.operations) {
      for (std::size_t i = 0; i < operation.operands.size(); ++i) {
        if (finds_resolved(graph, operation, i))
          eager_copies_[operation.operands[i]] = operation.plan->given[i];
      }
    }
  }

  void run() {
    Outcome best = walk();
    // Plain ops may differ between ranks, which must all end the search at the same point.
    const auto on_meshes = std::count_if(
        graph_.operations.begin(), graph_.operations.end(),
        [](const Operation& each) { return each.is_move() || each.plan->mesh != nullptr; });
    std::size_t walked = 0;
    for (std::size_t index = 0; index < picks_.size(); ++index) {
      if (graph_.operations[index].is_move() || graph_.operations[index].is_view() ||
          best.chosen[index]->moves.collectives == 0)
        continue;
      int tried = 0;
      for (const Candidate& candidate : candidates(index, best.given[index])) {
        // An op that finds its operands moved for it takes a candidate that sends nothing.
        if (candidate.merges.collectives + candidate.afterwards.collectives > 0 ||
            same_specs(candidate.inputs, best.chosen[index]->inputs)) {
          continue;
        }
        if (walked > kMostWalked || searches_.size() > kMostSearches) return rewrite(graph_, best);
        walked += on_meshes;
        const Candidate* before = std::exchange(picks_[index], &candidate);
        if (Outcome trial = walk(); trial.beats(best)) {
          best = std::move(trial);
        } else {
          picks_[index] = before;
        }
        if (++tried == kMostAlternatives) break;
      }
    }
    rewrite(graph_, best);
  }

 private:
  // What is known of one value during a walk.
  struct Whereabouts {
    Spec made;
    // Dispatch reads the resolved copy of a pending tensor in its place.
    Spec resolved = {};
    // The pending value that this pending one is a view of, or -1.
    int base = -1;
    ValueIds copies = {};
    // The layouts in which sums of terms of its gradient wait for each other.
    std::vector<Spec> terms = {};
  };

  const std::vector<Candidate>& candidates(std::size_t index, const std::vector<Spec>& given) {
    const Operation& operation = graph_.operations[index];
    std::uint64_t hash = operation.plan->hash;
    for (const Spec& spec : given) hash = mix(hash, spec->hash);
    std::vector<Candidate>& found = searches_[hash];
    if (found.empty())
      found = rank_candidates(operation.op->declaration().apply(*operation.args, given));
    return found;
  }

  bool is_held_view(const Operation& operation) const {
    return operation.is_view() && std::any_of(operation.results.begin(), operation.results.end(),
                                              [&](int id) { return graph_.values[id].is_held; });
  }

  static int find_copy(const Outcome& outcome, const Whereabouts& value, const Spec& spec) {
    const int* found = std::find_if(value.copies.begin(), value.copies.end(), [&](int copy) {
      return same_spec(outcome.copies[copy].spec, spec);
    });
    return found != value.copies.end() ? *found : -1;
  }

  static int add_copy(Outcome& outcome, Whereabouts& value, Copy copy) {
    outcome.charge(copy.traffic);
    if (value.made->layout.pending() && !copy.spec->layout.pending() && !value.resolved &&
        !copy.restores)
      value.resolved = copy.spec;
    outcome.copies.push_back(std::move(copy));
    return value.copies.emplace_back(static_cast<int>(outcome.copies.size()) - 1);
  }

  // The copy that an operation reads for an operand, or -1 if it needs nothing from other ranks.
  int read(Outcome& outcome, int index, int operand, Whereabouts& value) const {
    const Operation& operation = graph_.operations[index];
    const Spec& given = outcome.given[index][operand];
    const Spec& wanted = outcome.chosen[index]->inputs[operand];
    const int id = operation.operands[operand];
    if (operation.is_like(operand) || !given->layout.has_mesh()) return -1;
    const int from = same_spec(given, value.made) ? -1 : find_copy(outcome, value, given);
    if (operation.is_view()) {
      // A view that moves stays tied to its base, so it shares no copy.
      outcome.charge(outcome.chosen[index]->moves);
      return from;
    }
    int copy = find_copy(outcome, value, wanted);
    if (copy < 0) {
      const Traffic traffic =
          same_spec(given, wanted) ? Traffic() : estimate_redistribution(*given, *wanted);
      if (from >= 0) ++outcome.copies[from].readers;
      if (traffic.collectives == 0) return from;
      // Dispatch resolves a pending view at its base, for all of that base's views.
      const bool is_pending_view = given->layout.pending() && graph_.values[id].is_view;
      copy = add_copy(outcome, value,
                      {.value = id,
                       .spec = wanted,
                       .traffic = traffic,
                       .operation = index,
                       .from = from,
                       .may_be_explicit = !is_pending_view});
    }
    ++outcome.copies[copy].readers;
    // An op saves its operand as it found it, so its gradient would move that a second time. A
    // group may do so where the eager op saves nothing.
    const bool would_repeat =
        has_gradient(operation) && !given->layout.pending() &&
        (is_formula(*operation.op) || outcome.chosen[index] != &operation.plan->chosen);
    outcome.copies[copy].must_be_explicit |= picks_[index] != nullptr || would_repeat;
    return copy;
  }

  // An eager op would find a resolved copy of the value, which came through its base or was left by
  // an op that is dead. Without it the op would choose otherwise, and so would those after it.
  void resolve_as_eagerly(Outcome& outcome, std::vector<Whereabouts>& values, int id,
                          const Spec& eager, int index) const {
    int source = id;
    for (int base = values[id].base; base >= 0 && !values[source].resolved;
         base = values[base].base) {
      if (values[base].resolved || eager_copies_[base] ||
          values[base].made->numel() <= eager->numel())
        source = base;
    }
    Whereabouts& from = values[source];
    if (!from.resolved) {
      const Spec spec = eager_copies_[source] ? eager_copies_[source] : resolved(*from.made);
      add_copy(outcome, from,
               {.value = source,
                .spec = spec,
                .traffic = estimate_redistribution(*from.made, *spec),
                .operation = index,
                .must_be_explicit = true});
    }
    if (source == id) return;
    values[id].resolved = eager;
    if (const int copy = find_copy(outcome, from, from.resolved); copy >= 0)
      outcome.copies[copy].must_be_explicit = outcome.copies[copy].serves_views = true;
  }

  bool has_gradient(const Operation& operation) const {
    return std::any_of(operation.results.begin(), operation.results.end(),
                       [&](int id) { return graph_.values[id].requires_grad; });
  }

  // As in the engine, terms that need no collective to meet are added at once. Of a plain tensor
  // that several meshes read, only the first mesh's terms are counted.
  static void send_back(Whereabouts& value, Spec term) {
    if (!term->layout.has_mesh()) return;
    for (Spec& sum : value.terms) {
      if (!on_same_mesh(sum->layout, term->layout) || adds_into(*term, *sum)) return;
      if (!adds_into(*sum, *term)) continue;
      sum = std::move(term);
      return;
    }
    value.terms.push_back(std::move(term));
  }

  // The backward pass brings a value's gradient to the layout that the value was made in.
  static void charge_terms(Outcome& outcome, const Whereabouts& value) {
    const auto is_away = [&](const Spec& term) { return term->layout != value.made->layout; };
    if (std::any_of(value.terms.begin(), value.terms.end(), is_away))
      outcome.charge_backward(cheapest_meeting(value.terms, *value.made).traffic);
  }

  // It merges as much as the op does, and computes about twice as much.
  void charge_gradient(Outcome& outcome, const Operation& operation,
                       std::vector<Whereabouts>& values) const {
    const Candidate& chosen = *outcome.chosen.back();
    outcome.charge_backward(chosen.merges);
    outcome.seconds += 2 * chosen.compute_seconds;
    for (int operand = 0; operand < std::ssize(operation.operands); ++operand) {
      const int id = operation.operands[operand];
      if (graph_.values[id].requires_grad && !operation.is_like(operand))
        send_back(values[id], gradient_made_for(chosen, operand));
    }
  }

  // A move that the function asked for.
  void walk_move(Outcome& outcome, const Operation& move, Whereabouts& from) const {
    const Spec& target = graph_.values[move.results[0]].spec;
    outcome.given.back() = {from.made};
    outcome.chosen.push_back(nullptr);
    outcome.reads.emplace_back();
    outcome.charge(estimate_redistribution(*from.made, *target));
    if (has_gradient(move)) send_back(from, target);
  }

  Outcome walk() {
    std::vector<Whereabouts> values;
    values.reserve(graph_.values.size());
    for (const Value& value : graph_.values) values.push_back({value.spec});
    std::vector<bool> is_known(values.size());
    const auto is_pending_as_eagerly = [&](int id) {
      return values[id].made->layout.pending() &&
             same_spec(values[id].made, graph_.values[id].spec);
    };

    Outcome outcome;
    for (int index = 0; index < std::ssize(picks_); ++index) {
      const Operation& operation = graph_.operations[index];
      std::vector<Spec>& given = outcome.given.emplace_back();
      if (operation.is_move()) {
        walk_move(outcome, operation, values[operation.operands[0]]);
        continue;
      }
      for (const int id : operation.operands) {
        Whereabouts& value = values[id];
        // An input may come with a resolved copy.
        const Spec& eager = operation.plan->given[given.size()];
        if (!is_known[id] && !value.resolved && !same_spec(eager, value.made))
          value.resolved = eager;
        if (!value.resolved && !eager->layout.pending() && is_pending_as_eagerly(id))
          resolve_as_eagerly(outcome, values, id, eager, index);
        given.push_back(is_held_view(operation)                  ? graph_.values[id].spec
                        : value.resolved && !operation.is_view() ? value.resolved
                                                                 : value.made);
      }
      const Candidate* chosen = picks_[index];
      if (chosen == nullptr) {
        chosen = same_specs(given, operation.plan->given) ? &operation.plan->chosen
                                                          : candidates(index, given).data();
      }
      outcome.chosen.push_back(chosen);
      outcome.charge(chosen->merges);
      if (operation.plan->mesh != nullptr) outcome.seconds += chosen->compute_seconds;
      if (operation.plan->mesh != nullptr && has_gradient(operation))
        charge_gradient(outcome, operation, values);
      ValueIds& reads = outcome.reads.emplace_back();
      for (const int id : operation.operands)
        reads.push_back(read(outcome, index, static_cast<int>(reads.size()), values[id]));

      for (std::size_t i = 0; i < operation.results.size(); ++i) {
        const int id = operation.results[i];
        const Value& value = graph_.values[id];
        values[id].made = chosen->outputs[i];
        is_known[id] = true;
        if (operation.is_view() && chosen->moves.collectives == 0 && is_pending_as_eagerly(id) &&
            is_pending_as_eagerly(operation.operands[0]))
          values[id].base = operation.operands[0];
        if (value.is_held && value.requires_grad) send_back(values[id], resolved(*value.spec));
        if (!value.is_held || same_spec(value.spec, values[id].made)) continue;
        // It may lose the resolved copy that eager ops would have left with it.
        outcome.charge(estimate_redistribution(*value.spec, *resolved(*value.spec)));
        add_copy(outcome, values[id],
                 {.value = id,
                  .spec = value.spec,
                  .traffic = estimate_redistribution(*values[id].made, *value.spec),
                  .operation = index,
                  .restores = true,
                  .must_be_explicit = true});
      }
    }
    for (const Whereabouts& value : values) charge_terms(outcome, value);
    return outcome;
  }

  Graph& graph_;
  // For each operation: a candidate that it would not choose by itself, or null.
  std::vector<const Candidate*> picks_;
  // For each value: the resolved copy that some eager op finds in its place, or null.
  std::vector<Spec> eager_copies_;
  std::map<std::uint64_t, std::vector<Candidate>> searches_;
};

}  // namespace

void place(Graph& graph) {
  const auto needs_other_ranks = [&](const Operation& operation) {
    for (std::size_t i = 0; i < operation.operands.size(); ++i) {
      if (finds_resolved(graph, operation, i)) return true;
    }
    return !operation.is_move() && operation.plan->chosen.communicates();
  };
  if (std::any_of(graph.operations.begin(), graph.operations.end(), needs_other_ranks))
    Placer(graph).run();
}

}  // namespace tessera::compiler
