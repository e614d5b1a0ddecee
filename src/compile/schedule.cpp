#include "src/compile/schedule.h"

#include "src/compile/folding.h"
#include "src/compile/moves.h"
#include "src/compile/placement.h"
#include "src/compile/view_lifting.h"
#include "src/layout/hash.h"

namespace tessera::compiler {
namespace {

constexpr std::size_t kSchedulesPerGeneration = 128;

// Small moves wait until nothing else can run, and then travel together.
std::vector<Group> gather_small_moves(const Graph& graph, std::vector<Group> waiting) {
  const Links links(graph);
  std::vector<bool> has_run(graph.operations.size());
  const auto is_ready = [&](const Group& group) {
    for (const int member : group.members) {
      for (const int operand : graph.operations[member].operands) {
        const int maker = links.maker[operand];
        if (maker >= 0 && !has_run[maker] &&
            !std::binary_search(group.members.begin(), group.members.end(), maker))
          return false;
      }
    }
    return true;
  };
  std::vector<Group> ordered;
  const auto run = [&](Group group) {
    for (const int member : group.members) has_run[member] = true;
    ordered.push_back(std::move(group));
  };
  while (!waiting.empty()) {
    Group moves;
    for (Group& group : std::exchange(waiting, {})) {
      const Operation& first = graph.operations[group.members[0]];
      if (!is_ready(group)) {
        waiting.push_back(std::move(group));
      } else if (first.is_move() && first.can_wait && is_small(first.traffic)) {
        moves.members.push_back(group.members[0]);
      } else {
        run(std::move(group));
      }
    }
    if (!moves.members.empty()) run(std::move(moves));
  }
  return ordered;
}

}  // namespace

Schedule::Schedule(const Trace& trace, const Survey& survey)
    : key(survey.key), graph(trace, survey) {
  for (const Recorded& call : trace.calls) plans.push_back(call.plan);
  lift_views(graph);
  place(graph);
  for (Group& group : gather_small_moves(graph, form_groups(graph)))
    steps.push_back({std::move(group)});
  choose_leads(*this);
  for (Step& step : steps) {
    const Group& group = step.group;
    if (!group.domain || (group.members.size() == 1 && group.lead < 0)) continue;
    const auto fusion = std::make_shared<Fusion>(graph, group);
    if (group.lead >= 0) {
      const int product = graph.operations[group.lead].results[0];
      if (!graph.values[product].is_held) fusion->save_slope_in_place_of(product);
    }
    step.fusion = fusion;
  }
  choose_homes(*this);
  choose_junctions(*this);

  std::vector<int> last_step(graph.values.size(), -1);
  for (int index = 0; index < std::ssize(steps); ++index) {
    for (const int member : steps[index].group.with_lead()) {
      for (const int id : graph.operations[member].operands) last_step[id] = index;
      for (const int id : graph.operations[member].results) last_step[id] = index;
    }
  }
  for (int id = 0; id < std::ssize(last_step); ++id) {
    if (last_step[id] >= 0) steps[last_step[id]].releases.push_back(id);
  }
}

std::shared_ptr<const Schedule> find_schedule(const Trace& trace) {
  // Two generations: a full one becomes the old one, from which those still in use move back.
  using Schedules = std::unordered_map<std::uint64_t, std::shared_ptr<const Schedule>>;
  thread_local Schedules young;
  thread_local Schedules old;

  const Survey survey(trace);
  const std::uint64_t hash = mix_all(0, survey.key);
  const auto find_in = [&](const Schedules& schedules) {
    const auto found = schedules.find(hash);
    return found != schedules.end() && found->second->key == survey.key ? found->second : nullptr;
  };
  if (auto schedule = find_in(young)) return schedule;
  auto schedule = find_in(old);
  if (!schedule) schedule = std::make_shared<const Schedule>(trace, survey);
  if (young.size() >= kSchedulesPerGeneration) old = std::exchange(young, {});
  return young[hash] = std::move(schedule);
}

}  // namespace tessera::compiler
