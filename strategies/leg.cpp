#include "strategies/leg.h"

#include <algorithm>

namespace tessera::routing {
namespace {

// Below this size, and up to this many senders, a second round costs more than the bytes it saves.
constexpr std::int64_t kOneRoundBytes = 64 << 10;
constexpr int kOneRoundSenders = 8;
// From this size, parts come from memory, and reading fewer of them repays a second round.
constexpr std::int64_t kUncachedBytes = 2 << 20;
// Adding up this many pieces again is quicker than looking their sum up.
constexpr int kFewPieces = 32;

bool is_average(const std::optional<Placement>& pending) {
  return pending == Placement(Partial(Reduce::avg));
}

std::int64_t overlap(std::int64_t begin, std::int64_t end, const Box& box, int dim) {
  return std::max<std::int64_t>(
      0, std::min(end, box.start[dim] + box.shape[dim]) - std::max(begin, box.start[dim]));
}

std::int64_t overlap(const Box& a, const Box& b) {
  std::int64_t elements = 1;
  for (int dim = 0; dim < a.shape.rank(); ++dim) {
    elements *= overlap(a.start[dim], a.start[dim] + a.shape[dim], b, dim);
  }
  return elements;
}

// The outermost axes that cut a dimension at the same points in both layouts.
AxisSet common_axes(const Positions& mesh, const Grid::Ruler& a, const Grid::Ruler& b) {
  AxisSet common = 0;
  std::size_t pieces = 1;
  for (std::size_t depth = 0; depth < std::min(a.axes.size(), b.axes.size()); ++depth) {
    if (a.axes[depth] != b.axes[depth]) break;
    pieces *= mesh.size(a.axes[depth]);
    const std::size_t step_a = (a.cuts.size() - 1) / pieces;
    const std::size_t step_b = (b.cuts.size() - 1) / pieces;
    for (std::size_t cut = 1; cut < pieces; ++cut) {
      if (a.cuts[cut * step_a] != b.cuts[cut * step_b]) return common;
    }
    common |= axis_bit(a.axes[depth]);
  }
  return common;
}

AxisSet axes_of(const Grid::Ruler& ruler) {
  AxisSet axes = 0;
  for (const int axis : ruler.axes) axes |= axis_bit(axis);
  return axes;
}

// The elements of `box` along one dimension that lie in the pieces which agree with `position`
// along `axes`. The outer axes, up to `depth`, have come to `piece`.
std::int64_t length_in_pieces(const Grid& grid, const Grid::Ruler& ruler, AxisSet axes,
                              int position, const Box& box, std::size_t depth, int piece,
                              int pieces_within) {
  const std::int64_t length =
      overlap(ruler.cuts[piece], ruler.cuts[piece + pieces_within], box, ruler.dim);
  if (axes == 0 || length == 0) return length;
  const int axis = ruler.axes[depth];
  const int step = pieces_within / grid.size(axis);
  const auto within = [&](int coordinate) {
    return length_in_pieces(grid, ruler, axes & ~axis_bit(axis), position, box, depth + 1,
                            piece + coordinate * step, step);
  };
  if ((axes & axis_bit(axis)) != 0) return within(grid.coordinate(position, axis));
  std::int64_t total = 0;
  const std::int64_t start = box.start[ruler.dim];
  const auto first_piece =
      std::upper_bound(ruler.cuts.begin(), ruler.cuts.end(), start) - ruler.cuts.begin() - 1;
  for (int coordinate = std::max(0, static_cast<int>(first_piece) - piece) / step;
       coordinate < grid.size(axis) &&
       ruler.cuts[piece + coordinate * step] < start + box.shape[ruler.dim];
       ++coordinate) {
    total += within(coordinate);
  }
  return total;
}

}  // namespace

Leg::Leg(const TensorSpec& from, const TensorSpec& to, Aim aim)
    : from(from),
      to(to),
      source(from),
      target(to),
      is_one_mesh(from.layout.mesh() == to.layout.mesh()) {
  const std::optional<Placement> before = from.layout.pending();
  const std::optional<Placement> after = to.layout.pending();
  AxisSet still_pending = is_one_mesh && before == after ? source.pending & target.pending : 0;
  // An average of integers truncates, so it cannot be taken in stages.
  if (is_average(before) && !is_floating(from.dtype) && still_pending != source.pending) {
    still_pending = 0;
  }
  reduced = source.pending & ~still_pending;

  // An average has no identity, but is exact over equal parts.
  const AxisSet newly_pending = target.pending & ~still_pending;
  const AxisSet kept = is_average(after) ? 0 : newly_pending;
  kept_by_holder = is_one_mesh ? kept & source.sharded : 0;
  kept_by_first = kept & ~kept_by_holder;
  if (!is_one_mesh) return;

  assign_source_axes(still_pending);
  if (reduced != 0) divide_reduction(target.replicated | (newly_pending & ~kept), aim);
}

void Leg::assign_source_axes(AxisSet still_pending) {
  idle = still_pending | kept_by_holder;
  aligned = source.replicated;
  for (const Grid::Ruler& before : source.rulers()) {
    const Grid::Ruler* after = target.ruler_of(before.dim);
    if (after == nullptr) continue;
    idle |= common_axes(source, before, *after);
    // Only some coordinates of these axes need each cell, so the other replicas would sit idle.
    if ((axes_of(before) & ~idle) != 0) aligned &= ~axes_of(*after);
  }
}

void Leg::divide_reduction(AxisSet copies, Aim aim) {
  gathered = copies & source.sharded;
  scattered = copies & (aim == Aim::fewest_bytes ? ~source.sharded : reduced);
  if (aim == Aim::fewest_bytes) return;
  const int senders = source.count(reduced | gathered);
  const std::int64_t bytes = from.numel() * size_of(from.dtype);
  const bool is_small = bytes < kOneRoundBytes && senders <= kOneRoundSenders;
  // Two ranks that hold the two parts of all that they need send as much either way.
  const bool saves_nothing = senders == 2 && (source.sharded & ~idle) == 0 &&
                             from.held == to.held && bytes < kUncachedBytes;
  if (is_small || saves_nothing) gathered = scattered = 0;
}

AxisSet Leg::group_axes() const {
  const AxisSet crossed = crossed_axes();
  return aligned == 0 || source.stays_on_hosts(crossed) ? crossed : crossed | aligned;
}

bool Leg::moves_data() const {
  if (from.numel() == 0) return false;
  if (reduced != 0) return true;
  if (is_one_mesh && (source.sharded & ~idle) == 0) return false;
  const int positions = to.layout.mesh().size();
  for (int position = 0; position < positions; ++position) {
    if (bytes_received(position) > 0) return true;
  }
  return false;
}

std::int64_t Leg::elements_in_cells_of(AxisSet axes, int position, const Box& box) const {
  if (axes == 0) return box.shape.numel();
  Shape lengths = box.shape;
  for (const Grid::Ruler& ruler : source.rulers()) {
    const AxisSet own = axes & axes_of(ruler);
    if (own == 0) continue;
    const int pieces = static_cast<int>(ruler.cuts.size()) - 1;
    std::int64_t& length = lengths[ruler.dim];
    const auto measure = [&] {
      return length_in_pieces(source, ruler, own, position, box, 0, 0, pieces);
    };
    if (pieces <= kFewPieces) {
      length = measure();
      continue;
    }
    const auto [known, is_new] =
        lengths_.try_emplace({own, source.along(own, position), box.start[ruler.dim], length});
    if (is_new) known->second = measure();
    length = known->second;
  }
  return lengths.numel();
}

std::int64_t Leg::bytes_received(int position) const {
  if (target.along(kept_by_first, position) != 0) return 0;
  const Box box = target.box(position);
  const int rank = target.rank_at(position);
  const std::int64_t held = is_one_mesh            ? overlap(box, source.box(position))
                            : from.is_member(rank) ? overlap(box, source.box(source.of_rank(rank)))
                                                   : 0;
  const std::int64_t needed = elements_in_cells_of(kept_by_holder, position, box);
  if (reduced == 0) return (needed - held) * size_of(from.held);

  const int index = target.index(scattered, position);
  const int shares = target.count(scattered);
  const std::int64_t in_charge = elements_in_cells_of(kept_by_holder | gathered, position, box);
  const std::int64_t own_share = Share(held, index, shares).size();
  const std::int64_t share = own_share + Share(in_charge - held, index, shares).size();
  return (share * source.count(reduced) - own_share) * size_of(from.held) +
         (needed - share) * size_of(to.held);
}

Spec waypoint(const TensorSpec& from, const TensorSpec& to) {
  if (!from.layout.pending() || from.layout.mesh() == to.layout.mesh()) return nullptr;
  const Grid grid(from);
  if (grid.pending == 0) return nullptr;
  const Mesh& mesh = from.layout.mesh();
  // A scalar has nothing to scatter.
  if (from.rank() == 0) return with_layout(from, from.layout.resolved());

  // The pending axes cut the cells further, along their longest dimension.
  const Shape cell = grid.box(0).shape;
  const int dim = static_cast<int>(std::max_element(cell.begin(), cell.end()) - cell.begin());
  std::vector<Placement> placements = from.layout.placements();
  const Split* before = from.layout.split_of(dim);
  Split finer = {dim, before != nullptr ? before->axes : std::vector<int>(), {0}};
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    if (!placements[axis].is_pending()) continue;
    placements[axis] = Shard(dim);
    finer.axes.push_back(axis);
  }
  const std::vector<std::int64_t> cuts = from.layout.cuts(from.shape, dim);
  const int parts = grid.count(grid.pending);
  for (std::size_t piece = 0; piece + 1 < cuts.size(); ++piece) {
    for (int part = 0; part < parts; ++part) {
      finer.cuts.push_back(cuts[piece] + Share(cuts[piece + 1] - cuts[piece], part, parts).end);
    }
  }
  Layout layout = Layout(mesh, placements).with_order(dim, finer.axes).with_cuts(dim, finer.cuts);
  for (const Split& split : from.layout.splits()) {
    if (split.dim == dim) continue;
    layout = layout.with_order(split.dim, split.axes)
                 .with_cuts(split.dim, from.layout.cuts(from.shape, split.dim));
  }
  return with_layout(from, layout);
}

}  // namespace tessera::routing
