#pragma once

#include <string>
#include <vector>

#include "strategies/cost.h"

namespace tessera {

// What a redistribution does across all ranks, worked out without planning for each of them.
struct RedistributionReport {
  int collectives = 0;
  // The most that any rank receives.
  std::int64_t bytes_received = 0;
  // Over all ranks.
  std::int64_t total_bytes = 0;
  // The least that any plan could move. For a pending value that changes mesh, it is the least for
  // the steps that are taken.
  std::int64_t lower_bound_bytes = 0;
  // The most that any rank holds at once: source, target and, at worst, staging.
  std::int64_t peak_bytes = 0;
  double seconds = 0;
  // In words, in order.
  std::vector<std::string> steps;
};

// The specs have one shape and dtype, and both have meshes.
RedistributionReport report_redistribution(const TensorSpec& from, const TensorSpec& to);

}  // namespace tessera
