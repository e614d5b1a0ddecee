#pragma once

#include <tessera/extend/rule.h>

#include <array>

#include "strategies/cost.h"

// Expands a rule for one axis over the whole mesh, and prices the results.
namespace tessera {

// One way to run an op.
struct Candidate {
  // For each mesh axis, in words: `replicate`, `split k`, `keep P`.
  std::vector<std::string> choices;
  // What the kernel gets and gives.
  std::vector<Spec> inputs;
  std::vector<Spec> outputs;
  // The axes over which each stage merges summaries.
  std::array<AxisSet, kMergeStages> merge_axes = {};
  std::array<std::int64_t, kMergeStages> merge_bytes = {};

  Traffic moves;   // To bring the inputs there.
  Traffic merges;  // Of summaries.
  // To bring results to the layout of `Like` operands, or to resolve what moves have left pending.
  Traffic afterwards;
  double flops = 0;  // Of the rank that has most to do.
  double compute_seconds = 0;
  // Axes on which it starts a pending reduction, and placements of inputs that it changes.
  int new_pending = 0;
  int changes = 0;

  bool communicates() const {
    return moves.collectives + merges.collectives + afterwards.collectives > 0;
  }
  double seconds() const {
    return moves.seconds + merges.seconds + afterwards.seconds + compute_seconds;
  }
};

enum class Breadth {
  // Splits only along axes that split an input already, and keeps the best few after each axis.
  sensible,
  // Every combination that the rule allows, for tests on small meshes.
  exhaustive,
};

// Best first. One that needs no communication beats any that does, since placements are the user's
// statement of how work is divided; then the quickest wins, then the one that leaves least pending,
// then the one that changes least. Plain inputs count as replicated beside others, and alone have
// one candidate. Throws if the inputs are on different meshes or devices.
std::vector<Candidate> rank_candidates(const Rule& rule, Breadth breadth = Breadth::sensible);

}  // namespace tessera
