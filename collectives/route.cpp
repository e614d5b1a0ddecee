#include "collectives/route.h"

#include <tessera/error.h>

#include <unordered_map>

#include "src/layout/hash.h"

namespace tessera {
namespace {

// Routes on large meshes list many pieces, so the cache is bounded by those.
constexpr std::size_t kMostPieces = 1 << 18;
constexpr std::size_t kPiecesOfAnyRoute = 32;

std::shared_ptr<const Route> route_to_waypoint(const Spec& from, const Spec& to) {
  const Spec middle = routing::waypoint(*from, *to);
  return middle ? std::make_shared<const Route>(from, middle) : nullptr;
}

std::string describe(const TensorSpec& from, const TensorSpec& to) {
  if (from.layout.mesh() == to.layout.mesh()) {
    return fmt::format("{} to {} on mesh {}", from, to.layout, from.layout.mesh());
  }
  const auto name = [](const Mesh& mesh) {
    return mesh.size() == 1 ? fmt::format("rank {}", mesh.ranks()[0])
                            : fmt::format("mesh {} from rank {}", mesh, mesh.ranks()[0]);
  };
  return fmt::format("{} on {} to {} on {}", from, name(from.layout.mesh()), to.layout,
                     name(to.layout.mesh()));
}

}  // namespace

Route::Route(const Spec& origin, const Spec& destination)
    : origin(origin),
      first(route_to_waypoint(origin, destination)),
      from(first ? first->to : origin),
      to(destination),
      local_shape(to->box(this_process.rank).shape) {
  const routing::Leg leg(*from, *to);
  plan = routing::Itinerary(leg, this_process.rank);
  if (plan.group.empty()) return;
  moves_data = leg.moves_data();
  load = routing::Load(leg);
  has_second_phase = leg.swapped_axes() != 0;
  if (leg.reduced != 0) {
    combiner.emplace(*from->layout.pending(), from->held, to->held, leg.source.count(leg.reduced));
  }
  if (!moves_data) return;
  group_axes = leg.is_one_mesh ? leg.group_axes() : 0;
  group = comm::make_group(std::move(plan.group));
  subject = std::make_shared<const comm::Subject>(describe(*from, *to), mix(from->hash, to->hash));
}

std::shared_ptr<const Route> find_route(const Spec& from, const Spec& to) {
  thread_local std::unordered_map<std::uint64_t, std::shared_ptr<const Route>> routes;
  thread_local std::size_t pieces = 0;
  const std::uint64_t key =
      mix(mix(mix(from->hash, to->hash), this_process.rank), cost_model_version());
  if (const auto found = routes.find(key); found != routes.end()) {
    const Route& route = *found->second;
    if (same_spec(route.origin, from) && same_spec(route.to, to)) return found->second;
  }
  require(from->shape == to->shape && from->dtype == to->dtype,
          "a redistribution keeps shape and dtype, but would take {} to {}", *from, *to);
  require(
      from->device == to->device,
      "a redistribution stays on one kind of device, but would go from {} to {}: use `to` first",
      from->device, to->device);
  auto route = std::make_shared<const Route>(from, to);
  if (pieces > kMostPieces) {
    routes.clear();
    pieces = 0;
  }
  pieces += kPiecesOfAnyRoute + route->plan.sends.size() + route->plan.receives.size() +
            route->plan.swaps.size();
  return routes[key] = std::move(route);
}

}  // namespace tessera
