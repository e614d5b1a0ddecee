#pragma once

#include <tessera/models/language_model.h>

#include "src/cli/commands.h"
#include "strategies/cost.h"

namespace tessera::cli {

// One way to share a model and its batch out, with what a training step then costs rank 0, which
// has the largest parts.
struct SplitCost {
  std::vector<Axis> axes;
  bool recomputes = false;
  // Of parameters, gradients and the optimizer's moments.
  std::int64_t state_bytes = 0;
  // The rest is left at 0 if the state alone does not fit.
  std::int64_t peak_bytes = 0;
  Traffic traffic = {};
  double compute_seconds = 0;

  double seconds() const { return compute_seconds + traffic.seconds; }
  bool splits_layers() const { return axes.back().name == "tp"; }
};

// The training step that is asked about, with every default filled in.
struct Job {
  models::Config model;
  int ranks = 1;
  Device device = Device::cpu;
  std::int64_t batch = 1;
  std::int64_t length = 1;
  std::int64_t memory = 0;
  bool bf16 = false;

  bool fits(const SplitCost& split) const {
    return std::max(split.state_bytes, split.peak_bytes) <= memory;
  }
};

// The ways to split the ranks into `dp`, `fsdp` and `tp`.
std::size_t count_splits(const Job& job);

// Dry-runs each of them, or a spread of very many, with recomputation if it does not fit without.
// Those that fit come first, quickest first. It turns this process into a dry run.
std::vector<SplitCost> rank_splits(const Job& job);

}  // namespace tessera::cli
