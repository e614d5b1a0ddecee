#include "src/compile/placement.h"

#include <map>

#include "src/layout/hash.h"
#include "src/ops/formula.h"
#include "strategies/catalog.h"

namespace tessera::compiler {
namespace {

constexpr std::int64_t kMostSmallBytes = 64 << 10;

// These keep the first call short: the candidates tried for one op, the ops walked in all trials,
// and the plans searched for.
constexpr int kMostAlternatives = 4;
constexpr std::size_t kMostWalked = 20'000;
constexpr std::size_t kMostSearches = 128;

// A value in a layout other than the one that it was made in.
struct Copy {
  int value;
  Spec spec;
  Traffic traffic;
  // The operation that needs it first, or for one that restores a held value, its maker.
  int operation;
  bool restores = false;
  int readers = 0;
  bool may_be_explicit = true;
  bool must_be_explicit = false;
};

// The graph under one set of choices.
struct Outcome {
  bool beats(const Outcome& other) const {
    return seconds < other.seconds * (1 - 1e-9) && bytes <= other.bytes &&
           bytes + backward_bytes <= other.bytes + other.backward_bytes;
  }
  void charge_backward(const Traffic& traffic) {
    seconds += traffic.seconds;
    backward_bytes += traffic.bytes_received;
  }
  void charge(const Traffic& traffic) {
    seconds += traffic.seconds;
    bytes += traffic.bytes_received;
  }

  // For each operation: its operands as it finds them, its choice or null for a move, and the copy
  // or -1 that it reads for each.
  std::vector<std::vector<Spec>> given;
  std::vector<const Candidate*> chosen;
  std::vector<ValueIds> reads;
  std::vector<Copy> copies;
  double seconds = 0;
  std::int64_t bytes = 0;
  std::int64_t backward_bytes = 0;
};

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

class Placer {
 public:
  explicit Placer(Graph& graph) : graph_(graph), picks_(graph.operations.size()) {}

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
        if (walked > kMostWalked || searches_.size() > kMostSearches) return rewrite(best);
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
    rewrite(best);
  }

 private:
  // What is known of one value during a walk.
  struct Whereabouts {
    Spec made;
    // Dispatch reads the resolved copy of a pending tensor in its place.
    Spec resolved = {};
    ValueIds copies = {};
    // The layouts in which terms of its gradient are made. Those in one layout travel as their sum.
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
    if (operation.is_view()) {
      // A view that moves stays tied to its base, so it shares no copy.
      outcome.charge(outcome.chosen[index]->moves);
      return same_spec(given, value.made) ? -1 : find_copy(outcome, value, given);
    }
    int copy = find_copy(outcome, value, wanted);
    if (copy < 0) {
      const Traffic traffic =
          same_spec(given, wanted) ? Traffic() : estimate_redistribution(*given, *wanted);
      if (traffic.collectives == 0) return -1;
      // Dispatch resolves a pending view at its base, for all of that base's views.
      const bool is_pending_view = given->layout.pending() && graph_.values[id].is_view;
      copy = add_copy(outcome, value,
                      {.value = id,
                       .spec = wanted,
                       .traffic = traffic,
                       .operation = index,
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

  bool has_gradient(const Operation& operation) const {
    return std::any_of(operation.results.begin(), operation.results.end(),
                       [&](int id) { return graph_.values[id].requires_grad; });
  }

  // The backward pass brings a value's gradient to the layout that the value was made in.
  static void send_back(Outcome& outcome, Whereabouts& value, Spec term) {
    const auto is_alike = [&](const Spec& other) { return other->layout == term->layout; };
    if (std::any_of(value.terms.begin(), value.terms.end(), is_alike)) return;
    const Layout home = value.made->layout.has_mesh() ? value.made->layout.resolved()
                                                      : Layout::replicated(term->layout.mesh());
    if (term->layout != home)
      outcome.charge_backward(estimate_redistribution(*term, *with_layout(*term, home)));
    value.terms.push_back(std::move(term));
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
        send_back(outcome, values[id], gradient_made_for(chosen, operand));
    }
  }

  // A move that the function asked for.
  void walk_move(Outcome& outcome, const Operation& move, Whereabouts& from) const {
    const Spec& target = graph_.values[move.results[0]].spec;
    outcome.given.back() = {from.made};
    outcome.chosen.push_back(nullptr);
    outcome.reads.emplace_back();
    outcome.charge(estimate_redistribution(*from.made, *target));
    if (has_gradient(move)) send_back(outcome, from, target);
  }

  Outcome walk() {
    std::vector<Whereabouts> values;
    values.reserve(graph_.values.size());
    for (const Value& value : graph_.values) values.push_back({value.spec});
    std::vector<bool> is_known(values.size());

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
        if (!value.is_held || same_spec(value.spec, values[id].made)) continue;
        if (value.requires_grad) send_back(outcome, values[id], resolved(*value.spec));
        add_copy(outcome, values[id],
                 {.value = id,
                  .spec = value.spec,
                  .traffic = estimate_redistribution(*values[id].made, *value.spec),
                  .operation = index,
                  .restores = true,
                  .must_be_explicit = true});
      }
    }
    return outcome;
  }

  void rewrite(const Outcome& outcome) {
    const auto small_count =
        std::count_if(
            outcome.copies.begin(), outcome.copies.end(),
            [](const Copy& copy) { return copy.may_be_explicit && is_small(copy.traffic); }) +
        std::count_if(
            graph_.operations.begin(), graph_.operations.end(),
            [](const Operation& each) { return each.is_move() && is_small(each.traffic); });
    // The number of each value as it is made, and of each copy that has a move of its own.
    std::vector<int> made(graph_.values.size());
    for (int id = 0; id < std::ssize(made); ++id) made[id] = id;
    std::vector<int> copy_ids(outcome.copies.size(), -1);

    std::vector<Operation> operations;
    std::size_t next = 0;
    const auto add_move = [&](int result) {
      const Copy& copy = outcome.copies[next];
      operations.push_back(
          {.operands = {made[copy.value]}, .results = {result}, .traffic = copy.traffic});
      copy_ids[next] = result;
    };
    for (int index = 0; index < std::ssize(picks_); ++index) {
      Operation operation = std::move(graph_.operations[index]);
      if (operation.is_move()) {
        operation.operands = {made[operation.operands[0]]};
        operation.traffic = estimate_redistribution(*outcome.given[index][0],
                                                    *graph_.values[operation.results[0]].spec);
        operations.push_back(std::move(operation));
        continue;
      }
      const Candidate& chosen = *outcome.chosen[index];
      const auto is_next = [&](bool restores) {
        return next < outcome.copies.size() && outcome.copies[next].operation == index &&
               outcome.copies[next].restores == restores;
      };
      if (operation.is_view()) operation.traffic = chosen.moves;
      for (; is_next(false); ++next) {
        const Copy& copy = outcome.copies[next];
        const bool pays = copy.readers > 1 || (small_count > 1 && is_small(copy.traffic));
        if (copy.must_be_explicit || (copy.may_be_explicit && pays)) {
          add_move(graph_.add(
              {.spec = copy.spec, .requires_grad = graph_.values[copy.value].requires_grad}));
        } else {
          operation.traffic += copy.traffic;
          operation.traffic.collectives = 1;  // An op's operands travel together.
        }
      }
      operation.traffic += chosen.merges;
      operation.wanted = chosen.inputs;
      for (std::size_t i = 0; i < operation.operands.size(); ++i) {
        const int copy = outcome.reads[index][i];
        operation.operands[i] =
            copy >= 0 && copy_ids[copy] >= 0 ? copy_ids[copy] : made[operation.operands[i]];
      }
      for (std::size_t i = 0; i < operation.results.size(); ++i) {
        int& id = operation.results[i];
        if (same_spec(graph_.values[id].spec, chosen.outputs[i])) continue;
        Value elsewhere = graph_.values[id];
        elsewhere.spec = chosen.outputs[i];
        elsewhere.is_held = false;
        made[id] = graph_.add(std::move(elsewhere));
        id = made[id];
      }
      operations.push_back(std::move(operation));
      for (; is_next(true); ++next) add_move(outcome.copies[next].value);
    }
    graph_.operations = std::move(operations);
  }

  Graph& graph_;
  // For each operation: a candidate that it would not choose by itself, or null.
  std::vector<const Candidate*> picks_;
  std::map<std::uint64_t, std::vector<Candidate>> searches_;
};

}  // namespace

bool is_small(const Traffic& traffic) {
  return traffic.collectives > 0 && traffic.bytes_received <= kMostSmallBytes;
}

void place(Graph& graph) {
  if (std::any_of(graph.operations.begin(), graph.operations.end(), [](const Operation& each) {
        return !each.is_move() && each.plan->chosen.communicates();
      })) {
    Placer(graph).run();
  }
}

}  // namespace tessera::compiler
