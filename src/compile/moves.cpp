#include "src/compile/moves.h"

#include "strategies/catalog.h"

namespace tessera::compiler {
namespace {

constexpr std::int64_t kMostSmallBytes = 64 << 10;

// Whether an op that finds some operands moved for it would then choose other layouts.
bool would_stray(const Graph& graph, const Operation& operation) {
  if (operation.is_view()) return false;
  std::vector<Spec> given;
  for (const int id : operation.operands) given.push_back(graph.values[id].spec);
  const auto is_wanted = [&](const std::vector<Spec>& specs) {
    return std::equal(specs.begin(), specs.end(), operation.wanted.begin(), same_spec);
  };
  return !is_wanted(given) &&
         !is_wanted(
             rank_candidates(operation.op->declaration().apply(*operation.args, given))[0].inputs);
}

// Adds the local moves that give an op its operands just as it wants them.
void take_parts(Graph& graph, Operation& operation, std::vector<Operation>& before) {
  for (int operand = 0; operand < std::ssize(operation.operands); ++operand) {
    int& id = operation.operands[operand];
    const Spec given = graph.values[id].spec;
    const Spec& wanted = operation.wanted[operand];
    if (operation.is_like(operand) || !given->layout.has_mesh() || same_spec(given, wanted) ||
        estimate_redistribution(*given, *wanted).collectives > 0)
      continue;
    const int part = graph.add({.spec = wanted, .requires_grad = graph.values[id].requires_grad});
    before.push_back({.operands = {std::exchange(id, part)}, .results = {part}});
  }
}

}  // namespace

bool is_small(const Traffic& traffic) {
  return traffic.collectives > 0 && traffic.bytes_received <= kMostSmallBytes;
}

void rewrite(Graph& graph, const Outcome& outcome) {
  const auto small_count =
      std::count_if(
          outcome.copies.begin(), outcome.copies.end(),
          [](const Copy& copy) { return copy.may_be_explicit && is_small(copy.traffic); }) +
      std::count_if(graph.operations.begin(), graph.operations.end(),
                    [](const Operation& each) { return each.is_move() && is_small(each.traffic); });
  // The number of each value as it is made, and of each copy that has a move of its own.
  std::vector<int> made(graph.values.size());
  for (int id = 0; id < std::ssize(made); ++id) made[id] = id;
  std::vector<int> copy_ids(outcome.copies.size(), -1);

  std::vector<Operation> operations;
  std::size_t next = 0;
  // A copy that has no move of its own is made by its reader.
  const auto nearest_to = [&](int copy, int value) {
    while (copy >= 0 && copy_ids[copy] < 0) copy = outcome.copies[copy].from;
    return copy >= 0 ? copy_ids[copy] : made[value];
  };
  const auto add_move = [&](int result) {
    const Copy& copy = outcome.copies[next];
    operations.push_back({.operands = {nearest_to(copy.from, copy.value)},
                          .results = {result},
                          .traffic = copy.traffic,
                          .can_wait = !copy.serves_views});
    copy_ids[next] = result;
  };
  for (int index = 0; index < std::ssize(graph.operations); ++index) {
    Operation operation = std::move(graph.operations[index]);
    if (operation.is_move()) {
      operation.operands = {made[operation.operands[0]]};
      operation.traffic = estimate_redistribution(*outcome.given[index][0],
                                                  *graph.values[operation.results[0]].spec);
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
        add_move(graph.add(
            {.spec = copy.spec, .requires_grad = graph.values[copy.value].requires_grad}));
      } else {
        operation.traffic += copy.traffic;
        operation.traffic.collectives = 1;  // An op's operands travel together.
      }
    }
    operation.traffic += chosen.merges;
    operation.wanted = chosen.inputs;
    const ValueIds before = operation.operands;
    for (std::size_t i = 0; i < operation.operands.size(); ++i)
      operation.operands[i] = nearest_to(outcome.reads[index][i], operation.operands[i]);
    if (!std::equal(before.begin(), before.end(), operation.operands.begin()) &&
        would_stray(graph, operation))
      take_parts(graph, operation, operations);
    for (std::size_t i = 0; i < operation.results.size(); ++i) {
      int& id = operation.results[i];
      if (same_spec(graph.values[id].spec, chosen.outputs[i])) continue;
      Value elsewhere = graph.values[id];
      elsewhere.spec = chosen.outputs[i];
      elsewhere.is_held = false;
      made[id] = graph.add(std::move(elsewhere));
      id = made[id];
    }
    operations.push_back(std::move(operation));
    for (; is_next(true); ++next) add_move(outcome.copies[next].value);
  }
  graph.operations = std::move(operations);
}

}  // namespace tessera::compiler
