#include "strategies/itinerary.h"

#include <algorithm>

#include "strategies/topology.h"

namespace tessera::routing {
namespace {

// The ranks that hold the same copy of one part of one cell, and which of them serves whom.
class Holders {
 public:
  // They lie along `pool` from position `first` of the source.
  Holders(const Leg& leg, AxisSet pool, const std::vector<int>& offsets, int first)
      : leg_(leg), pool_(pool), first_(first) {
    by_host_.reserve(offsets.size());
    for (const int offset : offsets) {
      const int rank = leg.source.rank_at(first + offset);
      by_host_.emplace_back(host_of(rank), rank);
    }
    std::sort(by_host_.begin(), by_host_.end());
  }

  // Who serves a position of the target: itself if it can, then a rank of its host, and within
  // that the holders take turns.
  int serving(int position) const {
    if (by_host_.size() == 1) return by_host_[0].second;
    const Grid& target = leg_.target;
    const int rank = target.rank_at(position);
    const int host = host_of(rank);
    if (std::binary_search(by_host_.begin(), by_host_.end(), Place(host, rank))) return rank;

    const int turn = target.index(target.sharded & ~leg_.aligned, position) +
                     target.index(~target.sharded & ~leg_.aligned, position);
    const int preferred = in_turn(turn, position);
    if (host_of(preferred) == host) return preferred;
    const auto near = std::lower_bound(by_host_.begin(), by_host_.end(), Place(host, 0));
    const auto count = std::lower_bound(near, by_host_.end(), Place(host + 1, 0)) - near;
    return count == 0 ? preferred : near[position % count].second;
  }

 private:
  using Place = std::pair<int, int>;  // Host and rank.

  int in_turn(int turn, int position) const {
    const Grid& source = leg_.source;
    int holder = first_ + source.along(pool_ & leg_.aligned, position);
    for (AxisSet axes = pool_ & ~leg_.aligned; axes != 0; axes &= axes - 1) {
      const int axis = std::countr_zero(axes);
      holder += turn % source.size(axis) * source.stride(axis);
      turn /= source.size(axis);
    }
    return source.rank_at(holder);
  }

  const Leg& leg_;
  AxisSet pool_;
  int first_;
  std::vector<Place> by_host_;
};

class Planner {
 public:
  Planner(const Leg& leg, int rank, Itinerary& plan)
      : leg_(leg),
        source_(leg.source),
        target_(leg.target),
        rank_(rank),
        plan_(plan),
        group_axes_(leg.is_one_mesh ? leg.group_axes() : ~AxisSet{0}),
        pool_(source_.replicated & group_axes_),
        pool_offsets_(source_.offsets(pool_)),
        shares_(target_.count(leg.scattered)) {}

  void plan_group() {
    if (leg_.is_one_mesh) {
      plan_.group = source_.ranks_along(group_axes_, source_.of_rank(rank_));
      return;
    }
    plan_.group = leg_.from.layout.mesh().ranks();
    for (const int rank : leg_.to.layout.mesh().ranks()) {
      if (!leg_.from.is_member(rank)) plan_.group.push_back(rank);
    }
  }

  void plan_sends() {
    const int here = source_.of_rank(rank_);
    const Box held = source_.box(here);
    const Holders holders(leg_, pool_, pool_offsets_, source_.along(~pool_, here));
    // Receivers have this rank's coordinates off the group, and where they go by source cell.
    const AxisSet shared = ~group_axes_ | leg_.gathered;
    if (target_.along(shared & leg_.kept_by_first, here) != 0) return;
    const int origin = target_.along(shared & ~target_.sharded, here);
    const std::vector<int> reducers = target_.offsets(leg_.scattered);
    const std::vector<int> copies =
        target_.offsets(~(shared | target_.sharded | leg_.scattered | leg_.kept_by_first));

    target_.for_each_cell(held, [&](int cell, const Box& box) {
      if (target_.along(shared, cell) != target_.along(shared & target_.sharded, here)) return;
      for (int share = 0; share < shares_; ++share) {
        Transfer send = {piece_of(box, held, share), {}};
        if (send.piece.size() == 0) break;
        for (const int copy : copies) {
          const int position = origin + cell + reducers[share] + copy;
          const int receiver = target_.rank_at(position);
          if (receiver != rank_ && holders.serving(position) == rank_) {
            send.ranks.push_back(receiver);
          }
        }
        plan_.bytes_sent += send.piece.size() * std::ssize(send.ranks) * size_of(leg_.from.held);
        if (!send.ranks.empty()) plan_.sends.push_back(std::move(send));
      }
    });
  }

  void plan_receives() {
    const int here = target_.of_rank(rank_);
    const Box wanted = target_.box(here);
    plan_.has_gaps = target_.along(leg_.kept_by_first, here) != 0;
    if (plan_.has_gaps) return;
    if (leg_.from.is_member(rank_)) {
      plan_.own_shift = relative(wanted.start, source_.box(source_.of_rank(rank_)).start);
    }
    plan_.partners = target_.ranks_along(leg_.swapped_axes(), here);
    std::erase(plan_.partners, rank_);

    const int origin = source_.along(~group_axes_ & ~source_.sharded, here);
    const int swap_origin = target_.along(~leg_.swapped_axes(), here);
    const std::vector<int> parts = source_.offsets(leg_.reduced);
    const std::vector<int> reducers = target_.offsets(leg_.scattered);
    source_.for_each_cell(wanted, [&](int cell, const Box& box) {
      if (source_.along(leg_.kept_by_holder, cell) != source_.along(leg_.kept_by_holder, here)) {
        plan_.has_gaps = true;
        return;
      }
      for (int share = 0; share < shares_; ++share) {
        const Piece piece = piece_of(box, wanted, share);
        if (piece.size() == 0) break;
        const int reducer = swap_origin + source_.along(leg_.gathered, cell) + reducers[share];
        if (reducer == here) {
          plan_receive(piece, here, origin + cell, parts);
        } else {
          plan_.swaps.push_back({piece, {target_.rank_at(reducer)}});
          plan_.bytes_received += piece.size() * size_of(leg_.to.held);
        }
      }
    });
  }

 private:
  static Dims relative(Dims start, const Dims& origin) {
    for (int dim = 0; dim < start.rank(); ++dim) start[dim] -= origin[dim];
    return start;
  }

  Piece piece_of(const Box& box, const Box& local, int share) const {
    const Share range(box.shape.numel(), share, shares_);
    return {{relative(box.start, local.start), box.shape}, range.begin, range.end};
  }

  void plan_receive(const Piece& piece, int here, int cell, const std::vector<int>& parts) {
    Transfer receive = {piece, {}};
    for (const int part : parts) {
      const int sender = Holders(leg_, pool_, pool_offsets_, cell + part).serving(here);
      receive.ranks.push_back(sender);
      if (sender != rank_) plan_.bytes_received += piece.size() * size_of(leg_.from.held);
    }
    plan_.bytes_sent += piece.size() * std::ssize(plan_.partners) * size_of(leg_.to.held);
    plan_.receives.push_back(std::move(receive));
  }

  const Leg& leg_;
  const Grid& source_;
  const Grid& target_;
  const int rank_;
  Itinerary& plan_;
  const AxisSet group_axes_;
  const AxisSet pool_;  // The replicas that a piece may come from.
  const std::vector<int> pool_offsets_;
  const int shares_;
};

// Appends elements `[begin, end)` of `box`, which has size 1 in the dimensions before `dim`.
void append_boxes(SmallVector<Box, 3>& boxes, const Box& box, int dim, std::int64_t begin,
                  std::int64_t end) {
  if (begin == end) return;
  const std::int64_t elements = box.shape.numel();
  if (end - begin == elements) return boxes.push_back(box);
  const auto rows = [&](std::int64_t first, std::int64_t count) {
    Box part = box;
    part.start[dim] += first;
    part.shape[dim] = count;
    return part;
  };
  const std::int64_t row = elements / box.shape[dim];
  const std::int64_t first_whole = (begin + row - 1) / row;
  const std::int64_t last = end / row;
  if (first_whole > last)
    return append_boxes(boxes, rows(last, 1), dim + 1, begin % row, end % row);
  if (begin % row != 0) append_boxes(boxes, rows(first_whole - 1, 1), dim + 1, begin % row, row);
  if (first_whole < last) boxes.push_back(rows(first_whole, last - first_whole));
  if (end % row != 0) append_boxes(boxes, rows(last, 1), dim + 1, 0, end % row);
}

}  // namespace

SmallVector<Box, 3> boxes_of(const Piece& piece, int slice, int slices) {
  const Share range(piece.size(), slice, slices);
  SmallVector<Box, 3> boxes;
  append_boxes(boxes, piece.box, 0, piece.begin + range.begin, piece.begin + range.end);
  return boxes;
}

Itinerary::Itinerary(const Leg& leg, int rank) {
  const bool gives = leg.from.is_member(rank);
  const bool takes = leg.to.is_member(rank);
  if (!gives && !takes) return;
  Planner planner(leg, rank, *this);
  planner.plan_group();
  if (gives) planner.plan_sends();
  if (takes) planner.plan_receives();
}

Load::Load(const Leg& leg) {
  const std::int64_t wanted = leg.target.largest_cell();
  const int shares = leg.target.count(leg.scattered);
  const std::int64_t share = (wanted + shares - 1) / shares;
  bytes_out = leg.source.largest_cell() * size_of(leg.from.held);
  bytes_in = share * leg.source.count(leg.reduced) * size_of(leg.from.held);
  if (leg.swapped_axes() != 0) {
    bytes_out = std::max(bytes_out, share * size_of(leg.to.held));
    bytes_in = std::max(bytes_in, wanted * size_of(leg.to.held));
  }
}

}  // namespace tessera::routing
