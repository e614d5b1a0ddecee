#pragma once

#include "src/cli/commands.h"
#include "strategies/search.h"

namespace tessera::cli {

// One op that has a rule, as it was planned.
struct PlannedOp {
  std::string name;

  std::vector<Spec> given;
  // The ways to run it along one mesh axis: for each, its name and what it does.
  std::vector<std::pair<std::string, std::string>> rule;
  // Best first, without the outputs that only the gradient sees.
  std::vector<Candidate> candidates;
  // The first of them, whole.
  Candidate chosen;
};

struct PlannedCollective {
  std::string what;
  Traffic cost;
};

// The forward or the backward pass.
struct Pass {
  std::vector<PlannedOp> ops;
  std::vector<PlannedCollective> collectives;
  // Outputs or gradients, with their names.
  std::vector<std::pair<std::string, Spec>> results;
  // By one rank in the whole pass. Without it, the most in each collective is added up.
  std::optional<std::int64_t> most_received;

  Traffic traffic() const;
  // Of communication and local work.
  double seconds() const;
};

// What the runtime does with a call, seen by making it in a dry run.
struct Trace {
  explicit Trace(const PlanOptions& options);

  Mesh mesh;
  std::vector<Spec> operands;
  Pass forward;
  std::optional<Pass> backward;
};

}  // namespace tessera::cli
