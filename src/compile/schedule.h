#pragma once

#include "src/compile/fusion.h"
#include "src/compile/junction.h"

namespace tessera::compiler {

// All that can be decided once for traces that have one key.
struct Schedule {
  // A fused group, one op, or moves that share a collective.
  struct Step {
    Group group;
    // Null where an op, or moves, run as they would eagerly.
    std::shared_ptr<const Fusion> fusion = {};
    // The values that no later step reads.
    std::vector<int> releases = {};
    // It is a `cat`, and groups have stored some of its pieces in their homes.
    bool is_assembled = false;
  };

  Schedule(const Trace& trace, const Survey& survey);

  std::vector<std::uint64_t> key;
  // One for each recorded call. The key has their addresses.
  std::vector<std::shared_ptr<const Plan>> plans;
  Graph graph;
  std::vector<Step> steps;
  std::vector<Junction::Onward> junctions;
};

// From this thread's bounded cache, or new.
std::shared_ptr<const Schedule> find_schedule(const Trace& trace);

}  // namespace tessera::compiler
