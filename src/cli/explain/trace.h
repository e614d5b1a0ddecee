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
