#pragma once

#include "collectives/collective.h"
#include "strategies/cost.h"

namespace tessera::comm {

// The ranks of a mesh that differ from this one only along some axes, and a use for them.
struct Line {
  Group group;  // In mesh order.
  std::vector<int> others;
  std::shared_ptr<const Subject> subject;
};

// `doing` starts the subject. The result comes from a cache, and is valid until the next call.
const Line& line_of(const Mesh& mesh, AxisSet axes, std::string_view doing);

}  // namespace tessera::comm
