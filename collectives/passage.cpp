#include "collectives/passage.h"

#include "src/array/elementwise.h"
#include "src/layout/hash.h"

namespace tessera::comm {
namespace {

using routing::Piece;
using routing::Transfer;

// Only the first round of a started transfer overlaps with other work, so its rounds are large.
constexpr std::int64_t kOverlappedBytes = 256 << 20;

void for_each_box(const Piece& piece, int slice, int slices, const auto& visit) {
  if (slices == 1 && piece.size() == piece.box.shape.numel()) return visit(piece.box);
  for (const Box& box : boxes_of(piece, slice, slices)) visit(box);
}

// This rank's own part of a box of the target.
Array own_part(const Passenger& passenger, Box box) {
  for (int dim = 0; dim < box.start.rank(); ++dim) {
    box.start[dim] += passenger.route->plan.own_shift[dim];
  }
  return passenger.source.crop(box);
}

// Whether a piece that arrives is already what the target holds.
bool lands_as_sent(const Route& route) {
  return !route.combiner && route.from->held == route.to->held;
}

}  // namespace

void copy_own_pieces(const Passenger& passenger, int slice, int slices) {
  if (passenger.route->combiner) return;
  for (const Transfer& receive : passenger.route->plan.receives) {
    if (receive.ranks[0] != this_process.rank) continue;
    for_each_box(receive.piece, slice, slices, [&](const Box& box) {
      copy(passenger.target.crop(box), own_part(passenger, box));
    });
  }
}

Passage::Passage(std::span<const Passenger* const> passengers, Mode mode)
    : passengers_(passengers.begin(), passengers.end()),
      group_(find_group()),
      shares_memory_(Collective::can_share_memory(group_, passengers[0]->route->to->device)),
      round_bytes_(shares_memory_           ? Collective::shared_round_bytes()
                   : mode == Mode::blocking ? routing::kStagingBytes
                                            : kOverlappedBytes) {
  if (!shares_memory_) begin();
}

const Group& Passage::find_group() {
  const Route& route = *passengers_[0]->route;
  AxisSet axes = 0;
  for (const Passenger* passenger : passengers_) axes |= passenger->route->group_axes;
  if (axes == route.group_axes) return route.group;
  const routing::Positions mesh(route.to->layout.mesh());
  return joint_group_ = make_group(mesh.ranks_along(axes, mesh.of_rank(this_process.rank)));
}

void Passage::begin() {
  const Route& route = *passengers_[0]->route;
  Terms terms = {.subject = route.subject,
                 .others = static_cast<int>(passengers_.size()) - 1,
                 .fits_shared_memory = shares_memory_};
  for (const Passenger* passenger : passengers_) {
    terms.others_hash = mix(terms.others_hash, passenger->route->subject->hash);
    terms.lineage = mix(terms.lineage, passenger->lineage);
  }
  collective_.emplace(group_, route.to->device, terms);
  start_round();
}

// It goes by figures that are the same on every rank, so that all cut the rounds alike.
Passage::Slices Passage::next_slices() {
  Slices slices;
  for (std::int64_t used = 0; next_passenger_ < passengers_.size();) {
    const Passenger* passenger = passengers_[next_passenger_];
    const Route& route = *passenger->route;
    const std::int64_t bytes = route.load.bytes_out + (shares_memory_ ? 0 : route.load.bytes_in);
    const int count = bytes <= round_bytes_ ? 1 : static_cast<int>((bytes - 1) / round_bytes_ + 1);
    used += bytes / count;
    if (shares_memory_) used += Collective::shared_slack(group_, route.to->rank());
    if (used > round_bytes_ && !slices.empty()) break;
    slices.push_back({passenger, next_index_, count});
    if (++next_index_ == count) {
      next_index_ = 0;
      ++next_passenger_;
    }
  }
  return slices;
}

void Passage::list_first_phase(const Slice& slice) {
  const Passenger& passenger = *slice.passenger;
  const Route& route = *passenger.route;
  for (const Transfer& send : route.plan.sends) {
    for_each_box(send.piece, slice.index, slice.count, [&](const Box& box) {
      collective_->send(send.ranks, passenger.source.crop(box));
    });
  }
  for (const Transfer& receive : route.plan.receives) {
    for_each_box(receive.piece, slice.index, slice.count, [&](const Box& box) {
      for (const int sender : receive.ranks) {
        if (sender == this_process.rank) continue;
        if (lands_as_sent(route)) {
          collective_->receive(sender, passenger.target.crop(box));
        } else {
          collective_->expect(sender, box.shape, route.from->held);
        }
      }
    });
  }
}

void Passage::list_second_phase(const Slice& slice) {
  const Array& target = slice.passenger->target;
  const routing::Itinerary& plan = slice.passenger->route->plan;
  for (const Transfer& combined : plan.receives) {
    for_each_box(combined.piece, slice.index, slice.count,
                 [&](const Box& box) { collective_->send(plan.partners, target.crop(box)); });
  }
  for (const Transfer& swap : plan.swaps) {
    for_each_box(swap.piece, slice.index, slice.count,
                 [&](const Box& box) { collective_->receive(swap.ranks[0], target.crop(box)); });
  }
}

void Passage::start_round() {
  previous_.clear();
  for (const Slice& slice : current_) {
    if (slice.passenger->route->has_second_phase) previous_.push_back(slice);
  }
  current_ = next_slices();
  if (previous_.empty() && current_.empty()) return;
  for (const Slice& slice : previous_) list_second_phase(slice);
  for (const Slice& slice : current_) list_first_phase(slice);
  collective_->start();
  for (const Slice& slice : current_) copy_own_pieces(*slice.passenger, slice.index, slice.count);
}

void Passage::combine(const Slice& slice, const Array*& arrived) const {
  const Passenger& passenger = *slice.passenger;
  const Route& route = *passenger.route;
  if (lands_as_sent(route)) return;
  for (const Transfer& receive : route.plan.receives) {
    if (!route.combiner && receive.ranks[0] == this_process.rank) continue;
    for_each_box(receive.piece, slice.index, slice.count, [&](const Box& box) {
      if (!route.combiner) return copy(passenger.target.crop(box), *arrived++);
      Array own;
      SmallVector<const Array*, 8> parts;
      for (const int sender : receive.ranks) {
        parts.push_back(sender == this_process.rank ? &(own = own_part(passenger, box))
                                                    : arrived++);
      }
      (*route.combiner)(passenger.target.crop(box), parts);
    });
  }
}

void Passage::finish() {
  check_thread();
  if (failure_) std::rethrow_exception(failure_);
  try {
    run_rounds();
  } catch (...) {
    // A started passage outlives the exception, but must not keep its channel.
    failure_ = std::current_exception();
    collective_.reset();
    throw;
  }
}

void Passage::run_rounds() {
  if (!collective_) begin();
  while (!current_.empty() || !previous_.empty()) {
    const Array* arrived = collective_->finish().data();
    for (const Slice& slice : current_) combine(slice, arrived);
    collective_->end_round();
    start_round();
  }
}

}  // namespace tessera::comm
