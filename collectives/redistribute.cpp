#include "collectives/redistribute.h"

#include <tessera/error.h>

#include <algorithm>
#include <list>

#include "collectives/passage.h"
#include "src/array/backend.h"
#include "src/array/elementwise.h"

namespace tessera {
namespace {

using comm::Passage;
using comm::Passenger;

Scalar identity_for(const TensorSpec& spec) {
  return comm::identity_of_pending(*spec.layout.pending(), spec.held);
}

// The result as a view, where no rank needs another's data and this one needs no copy.
std::optional<Array> view_for(const Route& route, const Array& source) {
  const routing::Itinerary& plan = route.plan;
  const TensorSpec& to = *route.to;
  if (route.moves_data || route.local_shape.numel() == 0) return std::nullopt;
  if (plan.receives.empty()) {
    return filled({}, identity_for(to), to.held, to.device).broadcast_to(route.local_shape);
  }
  if (plan.has_gaps || route.from->held != to.held) return std::nullopt;
  return source.crop({plan.own_shift, route.local_shape});
}

Array run(const Move& move);

// Makes the target, and does all that needs no other rank. A waypoint is reached here.
Passenger board(const Move& move) {
  const Route& route = move.route;
  Passenger passenger = {&route,
                         route.first ? run({*route.first, move.local, move.lineage}) : move.local,
                         {},
                         move.lineage};
  if (std::optional<Array> view =
          move.may_alias ? view_for(route, passenger.source) : std::nullopt) {
    passenger.target = *std::move(view);
    return passenger;
  }
  passenger.target = Array(route.local_shape, route.to->held, route.to->device);
  if (route.plan.has_gaps) fill(passenger.target, identity_for(*route.to));
  if (!route.moves_data) {
    comm::copy_own_pieces(passenger, 0, 1);
  } else if (this_process.dry_run) {
    comm::counted.bytes_sent += route.plan.bytes_sent;
    comm::counted.bytes_received += route.plan.bytes_received;
  }
  return passenger;
}

bool travels(const Route& route) { return route.moves_data && !this_process.dry_run; }

bool is_collective(const Route& route) {
  return route.moves_data || (route.first && route.first->moves_data);
}

// Counts one collective. Its bytes may be counted much later, so an observer is told the plans'.
template <class Routes, class RouteOf>
void count_collective(const Routes& routes, const RouteOf& route_of) {
  ++comm::counted.collectives;
  if (Observer::current() == nullptr) return;
  Observer::Collective collective;
  for (const auto& each : routes) {
    const Route* route = route_of(each);
    collective.tensors.push_back({route->origin, route->to});
    for (; route != nullptr; route = route->first.get()) {
      collective.bytes_sent += route->plan.bytes_sent;
      collective.bytes_received += route->plan.bytes_received;
    }
  }
  Observer::current()->on_collective(collective);
}

Array run(const Move& move) {
  Passenger passenger = board(move);
  const Passenger* const alone[] = {&passenger};
  if (travels(move.route)) Passage(alone, Passage::Mode::blocking).finish();
  return std::move(passenger.target);
}

class Batch final : public Moving {
 public:
  Batch(std::span<const Move> moves, Passage::Mode mode) {
    passengers_.reserve(moves.size());
    for (const Move& move : moves) {
      if (mode == Passage::Mode::overlapped) routes_.push_back(move.route.shared_from_this());
      passengers_.push_back(board(move));
    }
    for (std::vector<const Passenger*>& party : parties()) {
      count_collective(party, [](const Passenger* one) { return one->route; });
      std::erase_if(party, [](const Passenger* one) { return !travels(*one->route); });
      if (party.empty()) continue;
      passages_.emplace_back(party, mode);
      if (mode == Passage::Mode::blocking) finish_passages();
    }
  }

  // Other ranks may need this one for a second phase.
  ~Batch() override {
    if (std::uncaught_exceptions() > 0) return;
    try {
      finish_passages();
    } catch (const std::exception&) {
      // The job has failed, and its next collective says so again.
    }
  }

  std::vector<Array> finish() override {
    finish_passages();
    std::vector<Array> targets;
    targets.reserve(passengers_.size());
    for (Passenger& passenger : passengers_) targets.push_back(std::move(passenger.target));
    return targets;
  }

 private:
  // Those that share their meshes, in the order of the first of each.
  std::vector<std::vector<const Passenger*>> parties() const {
    std::vector<std::vector<const Passenger*>> parties;
    for (const Passenger& passenger : passengers_) {
      const Route& route = *passenger.route;
      if (!is_collective(route)) continue;
      const auto party = std::find_if(parties.begin(), parties.end(), [&](const auto& members) {
        const Route& other = *members[0]->route;
        return other.from->layout.mesh() == route.from->layout.mesh() &&
               other.to->layout.mesh() == route.to->layout.mesh();
      });
      (party != parties.end() ? *party : parties.emplace_back()).push_back(&passenger);
    }
    return parties;
  }

  void finish_passages() {
    for (; !passages_.empty(); passages_.pop_front()) passages_.front().finish();
  }

  std::vector<std::shared_ptr<const Route>> routes_;
  std::vector<Passenger> passengers_;
  std::list<Passage> passages_;
};

}  // namespace

Array move(const Move& move) {
  if (is_collective(move.route)) count_collective(std::array{&move.route}, std::identity());
  return run(move);
}

std::vector<Array> move_all(std::span<const Move> moves) {
  return Batch(moves, Passage::Mode::blocking).finish();
}

std::unique_ptr<Moving> start_moves(std::span<const Move> moves) {
  return std::make_unique<Batch>(moves, Passage::Mode::overlapped);
}

}  // namespace tessera
