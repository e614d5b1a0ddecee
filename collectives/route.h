#pragma once

#include <optional>

#include "collectives/collective.h"
#include "collectives/combiner.h"
#include "collectives/redistribute.h"
#include "strategies/itinerary.h"

namespace tessera {

class Route : public std::enable_shared_from_this<Route> {
 public:
  Route(const Spec& origin, const Spec& destination);

  const Spec origin;
  // Leads from `origin` to `from` where a waypoint lies between them; mostly null.
  const std::shared_ptr<const Route> first;
  const Spec from;
  const Spec to;

  // Whether this rank is in either mesh, and some rank needs another's data from `from` to `to`.
  bool moves_data = false;
  routing::Itinerary plan;
  routing::Load load;
  bool has_second_phase = false;
  Shape local_shape;
  std::optional<comm::Combiner> combiner;

  AxisSet group_axes = 0;
  Group group;
  std::shared_ptr<const comm::Subject> subject;
};

}  // namespace tessera
