#include <fmt/ranges.h>

#include "src/cli/explain/text.h"
#include "src/cli/explain/trace.h"

namespace tessera::cli {
namespace {

constexpr std::size_t kMostCandidates = 6;

using Words = std::vector<std::string>;

Traffic traffic_of(const Candidate& candidate) {
  Traffic total = candidate.moves;
  total += candidate.merges;
  return total += candidate.afterwards;
}

std::string layouts_text(const std::vector<Spec>& specs) {
  Words words;
  for (const Spec& spec : specs) words.push_back(to_string(spec->layout));
  return listed(std::move(words), " ");
}

std::string specs_text(const std::vector<Spec>& specs) {
  Words words;
  for (const Spec& spec : specs) words.push_back(to_string(*spec));
  return listed(std::move(words), ", ");
}

std::string name_of(const Candidate& candidate) {
  return fmt::format("{}", fmt::join(candidate.choices, ", "));
}

std::string why_quicker(const Candidate& best, const Candidate& next) {
  const std::int64_t own = traffic_of(best).bytes_received;
  const std::int64_t others = traffic_of(next).bytes_received;
  if (own < others) {
    return fmt::format("it receives {}, the next best {}", bytes_text(own), bytes_text(others));
  }
  if (best.afterwards.seconds < next.afterwards.seconds)
    return "it leaves less to resolve afterwards";
  if (best.compute_seconds < next.compute_seconds) return "it leaves each rank less to compute";
  return "it waits for fewer or quicker exchanges";
}

// The first of the search's criteria that sets the winner apart from the runner-up.
std::string why_first_wins(const std::vector<Candidate>& candidates) {
  const Candidate& best = candidates[0];
  if (candidates.size() == 1) return "it is the only way to run the op on these inputs";
  const Candidate& next = candidates[1];
  if (best.communicates() != next.communicates()) return "it alone needs no communication";
  if (best.seconds() < next.seconds()) {
    return fmt::format("it is the quickest{}: {}",
                       best.communicates() ? "" : " of those that send nothing",
                       why_quicker(best, next));
  }
  if (best.new_pending < next.new_pending)
    return "it ties on time, and leaves fewer reductions pending";
  if (best.changes < next.changes) return "it ties on time, and changes fewer placements";
  return "it ties with the next best, and the search met it first";
}

Json to_json(const std::vector<Spec>& specs) {
  Json list = Json::list();
  for (const Spec& spec : specs) list.add(cli::to_json(*spec));
  return list;
}

void add_cost(Json& json, const Traffic& traffic, double seconds) {
  json.add("collectives", traffic.collectives);
  json.add("bytes_received", traffic.bytes_received);
  json.add("seconds", seconds);
}

Json to_json(const PlannedOp& op) {
  Json candidates = Json::list();
  for (const Candidate& candidate : op.candidates) {
    Json json =
        Json::object({{"choices", Json::list({candidate.choices.begin(), candidate.choices.end()})},
                      {"inputs", to_json(candidate.inputs)},
                      {"outputs", to_json(candidate.outputs)}});
    add_cost(json, traffic_of(candidate), candidate.seconds());
    candidates.add(std::move(json));
  }
  return Json::object({{"op", op.name},
                       {"inputs", to_json(op.given)},
                       {"reason", why_first_wins(op.candidates)},
                       {"candidates", std::move(candidates)}});
}

void add_pass(Json& json, const Pass& pass) {
  Json outputs = Json::list();
  for (const auto& [name, spec] : pass.results) {
    Json output = cli::to_json(*spec);
    output.add("name", name);
    outputs.add(std::move(output));
  }
  json.add("outputs", std::move(outputs));
  add_cost(json, pass.traffic(), pass.seconds());
  Json steps = Json::list();
  for (const PlannedCollective& collective : pass.collectives) steps.add(collective.what);
  json.add("steps", std::move(steps));
  Json ops = Json::list();
  for (const PlannedOp& op : pass.ops) ops.add(to_json(op));
  json.add("ops", std::move(ops));
}

class PlanText {
 public:
  PlanText(Format format, bool lists_all) : format_(format), lists_all_(lists_all) {}

  // An op that is one of many and needs no communication gets one line.
  std::string ops_of(const Pass& pass) const {
    std::string text;
    bool follows_line = false;
    for (const PlannedOp& op : pass.ops) {
      const Candidate& chosen = op.candidates[0];
      const bool is_line = pass.ops.size() > 1 && !lists_all_ && !chosen.communicates();
      if (!is_line) {
        text += fmt::format(
            "\n{}\n{}", heading(fmt::format("Candidates for {}", op.name), specs_text(op.given)),
            candidates_of(op));

      } else {
        text += fmt::format("{}  {} {} → {}: no communication\n", follows_line ? "" : "\n", op.name,
                            specs_text(op.given), layouts_text(chosen.outputs));
      }
      follows_line = is_line;
    }
    return text;
  }

  std::string rule_of(const PlannedOp& op) const {
    Table table({"choice", "placements"});
    for (const auto& [name, effect] : op.rule) table.add({name, effect});
    table.add({"replicate", "all R"});
    return fmt::format("\n{}\n{}", heading("Rule for one mesh axis", ""), table.render(format_));
  }

  std::string outcome_of(const Pass& pass, std::string_view results) const {
    const Traffic traffic = pass.traffic();
    std::string text =
        '\n' +
        heading(results, fmt::format("{}, about {}",
                                     traffic.collectives == 0
                                         ? "no communication"
                                         : count_text(traffic.collectives, "collective"),
                                     seconds_text(pass.seconds()))) +
        '\n';
    int number = 0;
    for (const PlannedCollective& collective : pass.collectives) {
      text += fmt::format("  {}. {}: a rank receives {}\n", ++number, collective.what,
                          bytes_text(collective.cost.bytes_received));
    }
    for (const auto& [name, spec] : pass.results) {
      text += fmt::format("  {} = {}{}\n", name, styled(to_string(*spec), kGreen, format_),
                          pending_note(*spec));
    }
    return text;
  }

  std::string heading(std::string_view title, std::string_view detail) const {
    return styled(title, kBold, format_) + (detail.empty() ? "" : fmt::format(": {}", detail));
  }

 private:
  std::string pending_note(const TensorSpec& spec) const {
    const Traffic cost = estimate_redistribution(spec, *with_layout(spec, spec.layout.resolved()));
    if (cost.collectives == 0) return "";
    return styled(
        fmt::format(", pending; to resolve it a rank receives {}", bytes_text(cost.bytes_received)),
        kYellow, format_);
  }

  std::string candidates_of(const PlannedOp& op) const {
    Table table({"", "on each axis", "inputs", "outputs", ">collectives", ">received", ">time"});
    const std::size_t count = op.candidates.size();
    const std::size_t shown = lists_all_ ? count : std::min(count, kMostCandidates);
    for (std::size_t i = 0; i < shown; ++i) {
      const Candidate& candidate = op.candidates[i];
      const Traffic traffic = traffic_of(candidate);
      table.add({i == 0 ? "✓" : "", name_of(candidate), layouts_text(candidate.inputs),
                 layouts_text(candidate.outputs), std::to_string(traffic.collectives),
                 bytes_text(traffic.bytes_received), seconds_text(candidate.seconds())},
                i == 0 ? kGreen : "");
    }
    std::string text = table.render(format_);
    if (shown < count) {
      text +=
          styled(fmt::format("     and {} more; --all lists them", count - shown), kDim, format_) +
          '\n';
    }
    return text +
           wrapped(fmt::format("The first wins because {}.", why_first_wins(op.candidates)), 2);
  }

  Format format_;
  bool lists_all_;
};

}  // namespace

std::string plan_op(const PlanOptions& options, Format format) {
  const Trace trace(options);
  if (format == Format::json) {
    Json json = Json::object(
        {{"op", options.op}, {"mesh", to_string(trace.mesh)}, {"inputs", to_json(trace.operands)}});
    add_pass(json, trace.forward);
    if (trace.backward) {
      Json backward = Json::object();
      add_pass(backward, *trace.backward);
      json.add("backward", std::move(backward));
    }
    return to_string(json) + '\n';
  }

  const PlanText plan(format, options.all_candidates);
  std::string text = plan.heading(fmt::format("{} on mesh {}", options.op, trace.mesh), "") + '\n';
  if (trace.forward.ops.size() == 1) text += plan.rule_of(trace.forward.ops[0]);
  text += plan.ops_of(trace.forward) + plan.outcome_of(trace.forward, "Result");
  if (!trace.backward) return text;
  return text + '\n' + plan.heading("Backward pass", "") + '\n' + plan.ops_of(*trace.backward) +
         plan.outcome_of(*trace.backward, "Gradients");
}

}  // namespace tessera::cli
