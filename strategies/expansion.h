#pragma once

#include <optional>

#include "strategies/search.h"

namespace tessera {

// What one mesh axis does: splits a factor, keeps a reduction pending, or with neither, replicates.
struct AxisChoice {
  const Factor* factor = nullptr;
  const Rule::Passage* passage = nullptr;

  bool operator==(const AxisChoice&) const = default;
};

// The layouts and the price of one choice for each axis of `mesh`, or nothing if the choices clash.
// `held` has the rule's inputs as they lie now, all on that mesh.
std::optional<Candidate> expand(const Rule& rule, const Mesh& mesh, const std::vector<Spec>& held,
                                const std::vector<AxisChoice>& choices);

}  // namespace tessera
