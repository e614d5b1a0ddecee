#include "src/cli/explain/trace.h"

#include <fmt/ranges.h>
#include <tessera/autograd.h>

#include "collectives/dry_run.h"
#include "collectives/observer.h"
#include "src/cli/explain/text.h"
#include "src/cli/invocation.h"
#include "src/dispatch/plan.h"
#include "src/dispatch/tensor_impl.h"
#include "src/io/file.h"
#include "strategies/catalog.h"
#include "strategies/redistribution_report.h"

namespace tessera::cli {
namespace {

using Words = std::vector<std::string>;

// On meshes up to this size the call is made as each rank in turn, which gives exact counts.
constexpr int kMostPlayedRanks = 64;

// JSON, but a word needs no quotes: a tensor, a dtype, `sum` or `inf`.
Json read_value(const std::string& text) {
  const bool is_literal = text == "true" || text == "false" || text == "null";
  const bool is_word =
      !text.empty() && (std::isalpha(static_cast<unsigned char>(text[0])) != 0 || text == "-inf");
  return is_word && !is_literal ? Json(text) : parse_json(text);
}

// The named arguments, and the operands under the names of the tensor parameters that are left.
Json read_arguments(const PlanOptions& options) {
  const Schema& schema = find_declaration(options.op).schema;
  Json args = Json::object();
  for (const std::string& arg : options.args) {
    const std::size_t equals = arg.find('=');
    require(equals != std::string::npos, "--arg takes NAME=VALUE, such as dim=-1, but got '{}'",
            arg);
    const std::string name = arg.substr(0, equals);
    require(args.find(name) == nullptr, "--arg gives '{}' twice", name);
    args.add(name, at_place("--arg " + name, [&] { return read_value(arg.substr(equals + 1)); }));
  }
  auto next = options.operands.begin();
  for (const Parameter& parameter : schema.parameters) {
    if (!parameter.takes_tensors() || args.find(parameter.name) != nullptr) continue;
    if (next == options.operands.end()) break;
    Json value = parameter.is_list ? Json::list() : read_value(*next++);
    while (parameter.is_list && next != options.operands.end()) value.add(read_value(*next++));
    args.add(parameter.name, std::move(value));
  }
  if (next != options.operands.end()) {
    fail("{} has no tensor parameter left for '{}'; give other values as --arg NAME=VALUE\n  {}",
         options.op, *next, schema.text);
  }
  return args;
}

std::string members_text(const std::vector<Factor::Member>& members, const Words& names) {
  Words parts;
  for (const Factor::Member& member : members) {
    if (member.tensor >= std::ssize(names)) continue;
    parts.push_back(fmt::format("{} {}", names[member.tensor], Shard(member.dim)));
  }
  return listed(std::move(parts), ", ");
}

std::string factor_text(const Factor& factor, const Words& operands, const Words& results) {
  Words inputs = {members_text(factor.inputs, operands)};
  for (const int addend : factor.addends) inputs.push_back(operands[addend] + " P");
  Words outputs = {members_text(factor.outputs, results)};
  if (factor.leaves && outputs[0].empty()) {
    outputs.push_back(to_string(*factor.leaves));
  }
  std::erase(inputs, "");
  std::erase(outputs, "");
  if (inputs.empty()) inputs = {"R"};
  if (outputs.empty()) outputs = {"R"};
  return fmt::format(
      "{} → {}{}", fmt::join(inputs, ", "), fmt::join(outputs, ", "),
      factor.stage ? fmt::format(", merging {} a row", bytes_text(factor.summary_bytes)) : "");
}

PlannedOp plan_of(const Rule& rule, std::vector<Candidate> candidates) {
  const int shown = static_cast<int>(rule.outputs.size()) - rule.args.schema().saved_count;
  for (Candidate& candidate : candidates) candidate.outputs.resize(shown);
  PlannedOp op{rule.args.schema().name, rule.inputs, {}, std::move(candidates), {}};
  Words operands;
  for (int i = 0; i < std::ssize(rule.inputs); ++i) operands.push_back(operand_name(rule.args, i));
  Words results;
  for (int i = 0; i < shown; ++i) results.push_back(result_name(rule.args.schema(), i));
  for (const Factor& factor : rule.all_factors) {
    op.rule.emplace_back("split " + factor.name, factor_text(factor, operands, results));
  }
  for (const Rule::Passage& passage : rule.passages) {
    Words inputs;
    for (const int operand : passage.operands) {
      inputs.push_back(fmt::format("{} {}", operands[operand], passage.pending));
    }
    op.rule.emplace_back(fmt::format("keep {}", passage.pending),
                         fmt::format("{} → {}", listed(inputs, ", "), passage.pending));
  }
  return op;
}

// Fills in a pass while it lives.
class Recorder final : public Observer {
 public:
  explicit Recorder(Pass& pass)
      : pass_(pass), chooser_([this](Rule& rule) {
          const std::vector<Candidate> candidates = rank_candidates(rule);
          pass_.ops.push_back(plan_of(rule, candidates));
          return pass_.ops.back().chosen = candidates[0];
        }) {}

  void on_collective(const Collective& collective) override {
    PlannedCollective planned{"", {1, 0, 0}};
    Words parts;
    for (const Moved& moved : collective.tensors) {
      const RedistributionReport report = report_redistribution(*moved.from, *moved.to);
      if (report.collectives == 0) continue;
      parts.push_back(fmt::format("{} → {}", *moved.from, moved.to->layout));
      planned.cost += {0, report.bytes_received, report.seconds};
    }
    if (const Summaries& summaries = collective.summaries; summaries.mesh != nullptr) {
      parts.push_back(fmt::format("summaries of {} over {}", bytes_text(summaries.bytes_each),
                                  axes_text(*summaries.mesh, axes_in(summaries.axes))));
      // The first rank of a group, which this is, is in every round of its tree.
      planned.cost +=
          {0, collective.bytes_received,
           estimate_merge(*summaries.mesh, summaries.axes, summaries.bytes_each).seconds};
    }
    planned.what = listed(std::move(parts), "; ");
    pass_.collectives.push_back(std::move(planned));
  }

 private:
  static std::vector<int> axes_in(AxisSet set) {
    std::vector<int> axes;
    for (int axis = 0; axis < kMaxAxes; ++axis) {
      if ((set >> axis & 1) != 0) axes.push_back(axis);
    }
    return axes;
  }

  Pass& pass_;
  PlanChooser chooser_;
};

// Counts what one rank receives in a pass that is recorded, and so needs no search.
class Counter final : public Observer {
 public:
  explicit Counter(Pass& pass)
      : pass_(pass), chooser_([this](Rule&) { return pass_.ops.at(ops_++).chosen; }) {
    pass_.most_received = pass_.most_received.value_or(0);
  }

  void on_collective(const Collective& collective) override {
    std::int64_t& most = pass_.collectives.at(collectives_++).cost.bytes_received;
    most = rank() == 0 ? collective.bytes_received : std::max(most, collective.bytes_received);
    received_ += collective.bytes_received;
    pass_.most_received = std::max(*pass_.most_received, received_);
  }

 private:
  Pass& pass_;
  PlanChooser chooser_;
  std::size_t ops_ = 0;
  std::size_t collectives_ = 0;
  std::int64_t received_ = 0;
};

// Running statistics and the weights of classes take no gradient.
bool is_constant(const Arguments& args, int operand) {
  const std::string& name = args.parameter_of(operand).name;
  return name.starts_with("running_") || (name == "weight" && args.has("target"));
}

// Makes the call as `rank`, with a `Watcher` on each pass.
template <class Watcher>
void play(Trace& trace, const Invocation& call, int rank) {
  start_dry_run(trace.mesh.size(), rank);
  std::vector<Tensor> inputs;
  for (const Spec& spec : trace.operands) {
    const bool wants_gradient = trace.backward && is_floating(spec->dtype) &&
                                !is_constant(call.arguments(), std::ssize(inputs));
    inputs.push_back(allocate_tensor(spec, 0));
    if (wants_gradient) inputs.back().requires_grad_();
  }
  std::optional<Watcher> watcher(std::in_place, trace.forward);
  const std::vector<Tensor> outputs = call(inputs);
  watcher.reset();
  trace.forward.results.clear();
  for (int i = 0; i < std::ssize(outputs); ++i) {
    trace.forward.results.emplace_back(result_name(call.arguments().schema(), i),
                                       outputs[i].impl().spec);
  }
  if (!trace.backward) return;

  std::vector<Tensor> roots;
  std::vector<Tensor> seeds;
  for (const Tensor& output : outputs) {
    if (!output.requires_grad()) continue;
    roots.push_back(output);
    seeds.push_back(empty_like(output));
  }
  require(!roots.empty(), "--backward: no result of this call has a gradient");
  watcher.emplace(*trace.backward);
  backward(roots, seeds);
  watcher.reset();
  trace.backward->results.clear();
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (!inputs[i].requires_grad() || !inputs[i].grad().defined()) continue;
    trace.backward->results.emplace_back(operand_name(call.arguments(), i),
                                         inputs[i].grad().impl().spec);
  }
}

}  // namespace

Traffic Pass::traffic() const {
  Traffic total;
  for (const PlannedCollective& collective : collectives) total += collective.cost;
  total.bytes_received = most_received.value_or(total.bytes_received);
  return total;
}

double Pass::seconds() const {
  double total = traffic().seconds;
  for (const PlannedOp& op : ops) total += op.candidates[0].compute_seconds;
  return total;
}

Trace::Trace(const PlanOptions& options)
    : mesh(Mesh::imagined(parse_axes(options.mesh), {.device = options.device})) {
  const Invocation call(options.op, read_arguments(options));
  for (const Json& operand : call.operands()) operands.push_back(parse_spec(mesh, operand.text()));
  if (options.backward) backward.emplace();
  play<Recorder>(*this, call, 0);
  if (mesh.size() > kMostPlayedRanks) return;
  for (int rank = 0; rank < mesh.size(); ++rank) play<Counter>(*this, call, rank);
}

}  // namespace tessera::cli
