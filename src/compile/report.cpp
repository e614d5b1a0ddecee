#include "src/compile/report.h"

#include <fmt/ranges.h>

namespace tessera::compiler {
namespace {

// The one op of a step that is neither a group, nor their pieces put together, nor a view, nor
// moves.
const Operation* unfused_op(const Graph& graph, const Schedule::Step& step) {
  const Operation& first = graph.operations[step.group.members[0]];
  return step.group.domain || step.is_assembled || first.is_move() || first.is_view() ? nullptr
                                                                                      : &first;
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string list_values(const ValueIds& ids) {
  constexpr std::size_t kMostListed = 8;
  const std::span<const int> listed(ids.data(), std::min(ids.size(), kMostListed));
  return fmt::format("%{}{}", fmt::join(listed, ", %"), listed.size() < ids.size() ? ", ..." : "");
}

std::string describe(const Graph& graph, const Operation& operation) {
  std::string text =
      fmt::format("    {} = {}({}) -> {}", list_values(operation.results),
                  operation.is_move() ? "move" : operation.op->name(),
                  list_values(operation.operands), *graph.values[operation.results[0]].spec);
  if (operation.traffic.collectives > 0) {
    text += fmt::format(", receiving {} bytes", operation.traffic.bytes_received);
    if (!operation.is_move()) text += " in " + counted(operation.traffic.collectives, "collective");
  }
  if (const Home& home = graph.values[operation.results[0]].home; home.whole >= 0)
    text += fmt::format(", stored in %{}", home.whole);
  if (operation.junction >= 0)
    text += fmt::format(", its gradient made at junction {}", operation.junction);
  return text + '\n';
}

// `f32[*,*]`: sizes are arguments, so only what is broadcast shows.
std::string pattern_of(const Value& value) {
  std::vector<std::string_view> sizes;
  for (const std::int64_t size : value.spec->shape) sizes.emplace_back(size == 1 ? "1" : "*");
  return fmt::format("{}[{}]{}", value.spec->dtype, fmt::join(sizes, ","),
                     value.strides.empty() ? "" : " strided");
}

std::string describe(const Graph& graph, const Fusion& fusion) {
  std::vector<std::string> patterns;
  std::vector<std::string> saved;
  for (std::size_t i = 0; i < fusion.inputs.size(); ++i) {
    patterns.push_back(pattern_of(graph.values[fusion.inputs[i]]));
    if (fusion.is_saved[i]) saved.push_back(fmt::format("%{}", fusion.inputs[i]));
  }
  std::string text =
      fmt::format("    stores {}; specialised on {}{}{}\n",
                  list_values({fusion.outputs.begin(), fusion.outputs.end()}),
                  fusion.domain.device(), patterns.empty() ? "" : ", ", fmt::join(patterns, ", "));
  if (fusion.saves_slope()) text += "    it saves its slope for the gradient\n";
  if (!saved.empty())
    text += fmt::format("    its gradient recomputes from {}\n", fmt::join(saved, ", "));
  return text;
}

std::string heading(const Graph& graph, const Schedule::Step& step) {
  const Group& group = step.group;
  const Operation& first = graph.operations[group.members[0]];
  if (first.is_move()) return first.traffic.collectives > 0 ? "one collective" : "a local copy";
  if (step.is_assembled) return "pieces that lie in place, and a copy of each other one";
  if (!group.domain) return fmt::format("left out, because {}", group.reason);
  return fmt::format("group {}{}{}", step.fusion ? step.fusion->name : first.op->name(),
                     group.reason.empty() ? "" : ", which ends because ", group.reason);
}

std::string describe(const Schedule& schedule) {
  const Graph& graph = schedule.graph;
  const Links links(graph);
  std::string text;
  for (std::size_t id = 0; id < graph.values.size(); ++id) {
    if (links.maker[id] < 0 && !links.uses[id].empty())
      text += fmt::format("  input %{}: {}\n", id, *graph.values[id].spec);
  }
  for (const Schedule::Step& step : schedule.steps) {
    text += fmt::format("  {}\n", heading(graph, step));
    for (const int member : step.group.with_lead())
      text += describe(graph, graph.operations[member]);
    if (step.fusion) text += describe(graph, *step.fusion);
  }
  return text;
}

}  // namespace

CompileStats Report::stats() const {
  CompileStats stats;
  for (const Part& part : parts) {
    if (!part.interruption.empty()) ++stats.interruptions;
    if (!part.schedule) continue;
    const Graph& graph = part.schedule->graph;
    stats.recorded += static_cast<int>(part.schedule->plans.size());
    stats.removed += graph.removed;
    for (const Schedule::Step& step : part.schedule->steps) {
      if (step.group.domain) ++stats.groups;
      if (unfused_op(graph, step) != nullptr) ++stats.unfused;
    }
  }
  return stats;
}

std::string Report::explain() const {
  const CompileStats counts = stats();
  std::string text =
      fmt::format("{} recorded, {} removed, {}, {} unfused, {}\n", counted(counts.recorded, "op"),
                  counts.removed, counted(counts.groups, "group"), counts.unfused,
                  counted(counts.interruptions, "interruption"));
  for (const Part& part : parts) {
    if (part.schedule) text += describe(*part.schedule);
    if (!part.interruption.empty())
      text += fmt::format("interrupted, because {}\n", part.interruption);
  }
  return text;
}

std::string Report::objection() const {
  for (const Part& part : parts) {
    if (!part.interruption.empty()) return objection_to(part.interruption);
    std::string objection = objection_to(*part.schedule, [](int /*call*/) { return true; });
    if (!objection.empty()) return objection;
  }
  return {};
}

std::string objection_to(std::string_view interruption) {
  return fmt::format("recording was interrupted, because {}", interruption);
}

std::string objection_to(const Schedule& schedule, const std::function<bool(int call)>& is_strict) {
  for (const Schedule::Step& step : schedule.steps) {
    const Operation* alone = unfused_op(schedule.graph, step);
    if (alone != nullptr && is_strict(alone->call))
      return fmt::format("`{}` was left out, because {}", alone->op->name(), step.group.reason);
  }
  return {};
}

}  // namespace tessera::compiler
