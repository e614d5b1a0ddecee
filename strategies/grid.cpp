#include "strategies/grid.h"

#include <algorithm>
#include <bit>

#include "strategies/topology.h"

namespace tessera::routing {
namespace {

// Visits the axes of a set in mesh order.
void for_each_axis(AxisSet axes, const auto& visit) {
  for (; axes != 0; axes &= axes - 1) visit(std::countr_zero(axes));
}

}  // namespace

std::string name_axes(const Mesh& mesh, AxisSet axes) {
  std::string names;
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    if ((axes & axis_bit(axis)) == 0) continue;
    names += fmt::format("{}'{}'", names.empty() ? "" : " and ", mesh.axes()[axis].name);
  }
  return (std::has_single_bit(axes) ? "axis " : "axes ") + names;
}

Positions::Positions(const Mesh& mesh)
    : mesh_(mesh), ranks_(mesh.ranks()), sizes_(mesh.ndim()), strides_(mesh.ndim()) {
  int stride = 1;
  for (int axis = mesh.ndim() - 1; axis >= 0; --axis) {
    sizes_[axis] = mesh.axes()[axis].size;
    strides_[axis] = stride;
    stride *= sizes_[axis];
    if (sizes_[axis] > 1) real_axes_ |= axis_bit(axis);
  }
}

int Positions::of_rank(int rank) const {
  const Dims coordinates = mesh_.coordinates_of(rank);
  std::int64_t position = 0;
  for (int axis = 0; axis < coordinates.rank(); ++axis)
    position += coordinates[axis] * stride(axis);
  return static_cast<int>(position);
}

int Positions::count(AxisSet axes) const {
  int count = 1;
  for_each_axis(axes & real_axes_, [&](int axis) { count *= size(axis); });
  return count;
}

int Positions::along(AxisSet axes, int position) const {
  int offset = 0;
  for_each_axis(axes & real_axes_,
                [&](int axis) { offset += coordinate(position, axis) * stride(axis); });
  return offset;
}

std::vector<int> Positions::offsets(AxisSet axes) const {
  std::vector<int> offsets = {0};
  for_each_axis(axes & real_axes_, [&](int axis) {
    std::vector<int> finer;
    finer.reserve(offsets.size() * size(axis));
    for (const int outer : offsets) {
      for (int step = 0; step < size(axis); ++step) finer.push_back(outer + step * stride(axis));
    }
    offsets = std::move(finer);
  });
  return offsets;
}

int Positions::index(AxisSet axes, int position) const {
  int index = 0;
  for_each_axis(axes & real_axes_,
                [&](int axis) { index = index * size(axis) + coordinate(position, axis); });
  return index;
}

std::vector<int> Positions::ranks_along(AxisSet axes, int position) const {
  std::vector<int> ranks = offsets(axes);
  const int origin = along(~axes, position);
  for (int& entry : ranks) entry = rank_at(origin + entry);
  return ranks;
}

bool Positions::stays_on_hosts(AxisSet axes) const {
  const std::vector<int> line = offsets(axes);
  for (const int origin : offsets(~axes)) {
    const int host = host_of(rank_at(origin));
    for (const int offset : line) {
      if (host_of(rank_at(origin + offset)) != host) return false;
    }
  }
  return true;
}

bool Positions::corners_share_host(AxisSet axes) const {
  const int last = static_cast<int>(ranks_.size()) - 1;
  const int span = along(axes, last);
  return host_of(rank_at(0)) == host_of(rank_at(span)) &&
         host_of(rank_at(last - span)) == host_of(rank_at(last));
}

Grid::Grid(const TensorSpec& spec) : Positions(spec.layout.mesh()), shape_(spec.shape) {
  for_each_axis(real_axes(), [&](int axis) {
    const Placement& placement = spec.layout.placements()[axis];
    (placement.is_shard()     ? sharded
     : placement.is_pending() ? pending
                              : replicated) |= axis_bit(axis);
  });
  rulers_.reserve(spec.layout.splits().size());
  for (const Split& split : spec.layout.splits()) {
    SmallVector<int, 4> axes;
    for (const int axis : split.axes) {
      if (size(axis) > 1) axes.push_back(axis);
    }
    if (!axes.empty()) rulers_.push_back({split.dim, axes, spec.layout.cuts(shape_, split.dim)});
  }
}

const Grid::Ruler* Grid::ruler_of(int dim) const {
  for (const Ruler& ruler : rulers_) {
    if (ruler.dim == dim) return &ruler;
  }
  return nullptr;
}

int Grid::piece(const Ruler& ruler, int position) const {
  int piece = 0;
  for (const int axis : ruler.axes) piece = piece * size(axis) + coordinate(position, axis);
  return piece;
}

Box Grid::box(int position) const {
  Box box{Dims(shape_.size()), shape_};
  for (const Ruler& ruler : rulers_) {
    const int held = piece(ruler, position);
    box.start[ruler.dim] = ruler.cuts[held];
    box.shape[ruler.dim] = ruler.cuts[held + 1] - ruler.cuts[held];
  }
  return box;
}

std::int64_t Grid::largest_cell() const {
  Shape largest = shape_;
  for (const Ruler& ruler : rulers_) {
    std::int64_t& length = largest[ruler.dim] = 0;
    for (std::size_t end = 1; end < ruler.cuts.size(); ++end) {
      length = std::max(length, ruler.cuts[end] - ruler.cuts[end - 1]);
    }
  }
  return largest.numel();
}

void Grid::for_each_cell(const Box& box, const std::function<void(int, const Box&)>& visit) const {
  Box shared = box;
  if (box.shape.numel() > 0) visit_cells(0, 0, box, shared, visit);
}

void Grid::visit_cells(std::size_t depth, int cell, const Box& box, Box& shared,
                       const std::function<void(int, const Box&)>& visit) const {
  if (depth == rulers_.size()) return visit(cell, shared);
  const Ruler& ruler = rulers_[depth];
  const std::int64_t end = box.start[ruler.dim] + box.shape[ruler.dim];
  for (std::int64_t start = box.start[ruler.dim]; start < end;) {
    const auto next_cut = std::upper_bound(ruler.cuts.begin(), ruler.cuts.end(), start);
    int rest = static_cast<int>(next_cut - ruler.cuts.begin()) - 1;
    int offset = 0;
    for (auto inner = std::ssize(ruler.axes) - 1; inner >= 0; --inner) {
      const int axis = ruler.axes[inner];
      offset += rest % size(axis) * stride(axis);
      rest /= size(axis);
    }
    shared.start[ruler.dim] = start;
    shared.shape[ruler.dim] = std::min(end, *next_cut) - start;
    visit_cells(depth + 1, cell + offset, box, shared, visit);
    start = *next_cut;
  }
}

}  // namespace tessera::routing
