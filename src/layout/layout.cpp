#include <fmt/ranges.h>
#include <tessera/error.h>
#include <tessera/layout.h>

#include <cmath>

#include "src/layout/hash.h"

namespace tessera {
namespace {

std::vector<Placement> in_mesh_order(const Mesh& mesh, std::initializer_list<AxisPlacement> given) {
  const auto named = std::count_if(given.begin(), given.end(),
                                   [](const AxisPlacement& item) { return !item.axis.empty(); });
  std::vector<Placement> placements;
  if (named == 0 && given.size() > 0) {
    for (const AxisPlacement& item : given) placements.push_back(item.placement);
    return placements;
  }
  require(named == std::ssize(given), "name the axis of every placement, or of none");
  placements.resize(mesh.ndim());
  std::vector<bool> is_placed(mesh.ndim());
  for (const AxisPlacement& item : given) {
    const int axis = mesh.axis(item.axis);
    require(!is_placed[axis], "axis '{}' is given two placements", item.axis);
    is_placed[axis] = true;
    placements[axis] = item.placement;
  }
  return placements;
}

std::int64_t count_pieces(const Mesh& mesh, const Split& split) {
  std::int64_t pieces = 1;
  for (const int axis : split.axes) pieces *= mesh.size(axis);
  return pieces;
}

// Where piece `index` of `parts` starts when `torch.chunk` cuts `length` elements.
std::int64_t chunk_start(std::int64_t length, int parts, std::int64_t index) {
  return std::min(length, (length + parts - 1) / parts * index);
}

std::vector<std::int64_t> default_cuts(const Mesh& mesh, const Split& split, std::int64_t size) {
  std::vector<std::int64_t> cuts = {0, size};
  for (const int axis : split.axes) {
    const int parts = mesh.size(axis);
    std::vector<std::int64_t> finer((cuts.size() - 1) * parts + 1, size);
    // The search asks for thousands of cuts for each candidate. Most pieces are as long as the one
    // before, which saves their division.
    std::int64_t length = 0;
    std::int64_t step = 0;
    for (std::size_t piece = 0; piece + 1 < cuts.size(); ++piece) {
      const std::int64_t start = cuts[piece];
      if (cuts[piece + 1] - start != length) {
        length = cuts[piece + 1] - start;
        step = chunk_start(length, parts, 1);
      }
      for (int part = 0; part < parts; ++part) {
        finer[piece * parts + part] = start + std::min(length, step * part);
      }
    }
    cuts = std::move(finer);
  }
  return cuts;
}

void sort_by_dim(std::vector<Split>& splits) {
  std::sort(splits.begin(), splits.end(),
            [](const Split& a, const Split& b) { return a.dim < b.dim; });
}

}  // namespace

Layout::Layout(const Mesh& mesh, std::initializer_list<AxisPlacement> placements)
    : Layout(mesh, in_mesh_order(mesh, placements)) {}

Layout::Layout(const Mesh& mesh, std::vector<Placement> placements)
    : mesh_(mesh), placements_(std::move(placements)) {
  require(std::ssize(placements_) == mesh.ndim(),
          "mesh {} needs one placement for each of its axes, which is {}, but got {}", mesh,
          mesh.ndim(), placements_.size());
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    const Placement& placement = placements_[axis];
    require(!std::isnan(placement.order), "the order of a NormPartial cannot be NaN");
    if (placement.is_pending()) {
      require(placement == *pending(),
              "{} and {} cannot both be pending: the value would depend on their order", *pending(),
              placement);
    }
    if (!placement.is_shard()) continue;
    if (split_of(placement.dim) == nullptr) splits_.push_back({placement.dim, {}, {}});
    sharded(placement.dim).axes.push_back(axis);
  }
  sort_by_dim(splits_);
}

Layout Layout::replicated(const Mesh& mesh) { return {mesh, std::vector<Placement>(mesh.ndim())}; }

Split& Layout::sharded(int dim) {
  const Split* split = split_of(dim);
  require(split != nullptr, "layout {} does not shard dimension {}", *this, dim);
  return splits_[split - splits_.data()];
}

Layout Layout::with_cuts(int dim, std::vector<std::int64_t> cuts) const {
  Layout result = *this;
  Split& split = result.sharded(dim);
  const std::int64_t pieces = count_pieces(*mesh_, split);
  require(
      std::ssize(cuts) == pieces + 1 && cuts[0] == 0 && std::is_sorted(cuts.begin(), cuts.end()),
      "dimension {} has {} pieces, so it needs {} cut points that start at 0 and never fall, "
      "but got [{}]",
      dim, pieces, pieces + 1, fmt::join(cuts, ":"));
  split.cuts = std::move(cuts);
  return result;
}

Layout Layout::with_order(int dim, const std::vector<int>& axes) const {
  Layout result = *this;
  Split& split = result.sharded(dim);
  require(std::is_permutation(axes.begin(), axes.end(), split.axes.begin(), split.axes.end()),
          "dimension {} is sharded by axes [{}], and [{}] is not an order of them", dim,
          fmt::join(split.axes, ","), fmt::join(axes, ","));
  split.axes = axes;
  return result;
}

Layout Layout::with(int axis, Placement placement) const {
  require(axis >= 0 && axis < mesh().ndim(), "mesh {} has no axis {}", mesh(), axis);
  std::vector<Placement> placements = placements_;
  placements[axis] = placement;
  Layout result(mesh(), std::move(placements));
  for (Split& split : result.splits_) {
    const Split* before = split_of(split.dim);
    if (before != nullptr && before->axes.size() == split.axes.size()) split = *before;
  }
  return result;
}

Layout Layout::resolved() const {
  Layout result = *this;
  for (Placement& placement : result.placements_) {
    if (placement.is_pending()) placement = Replicate();
  }
  return result;
}

Layout Layout::fitted(const Shape& shape) const {
  Layout result = *this;
  result.splits_.clear();
  for (Split split : splits_) {
    require(split.dim >= -shape.rank() && split.dim < shape.rank(),
            "{} does not fit shape {}, which has no dimension {}", Shard(split.dim), shape,
            split.dim);
    split.dim = wrap_dim(split.dim, shape.rank());
    require(result.split_of(split.dim) == nullptr,
            "layout {} names dimension {} of shape {} in two ways: write it as {} on every axis",
            *this, split.dim, shape, split.dim);
    for (const int axis : split.axes) result.placements_[axis].dim = split.dim;
    if (!split.cuts.empty()) {
      require(split.cuts.back() == shape[split.dim],
              "the cuts of dimension {} end at {}, but shape {} has size {} there", split.dim,
              split.cuts.back(), shape, shape[split.dim]);
      if (split.cuts == default_cuts(*mesh_, split, shape[split.dim])) split.cuts.clear();
    }
    result.splits_.push_back(std::move(split));
  }
  sort_by_dim(result.splits_);
  return result;
}

const Mesh& Layout::mesh() const {
  require(has_mesh(), "this tensor is plain and has no mesh: `distribute` gives it one");
  return *mesh_;
}

const Split* Layout::split_of(int dim) const {
  for (const Split& split : splits_) {
    if (split.dim == dim) return &split;
  }
  return nullptr;
}

std::optional<Placement> Layout::pending() const {
  for (const Placement& placement : placements_) {
    if (placement.is_pending()) return placement;
  }
  return std::nullopt;
}

bool Layout::is_replicated() const { return splits_.empty() && !pending(); }

std::vector<std::int64_t> Layout::cuts(const Shape& shape, int dim) const {
  const Split* split = split_of(dim);
  if (split == nullptr) return {0, shape[dim]};
  return split->cuts.empty() ? default_cuts(*mesh_, *split, shape[dim]) : split->cuts;
}

Box Layout::box(const Shape& shape, int rank) const {
  Box box{Dims(shape.size()), shape};
  if (splits_.empty()) return box;
  const Dims place = mesh_->coordinates_of(rank);
  for (const Split& split : splits_) {
    std::int64_t& start = box.start[split.dim];
    std::int64_t& length = box.shape[split.dim];
    std::int64_t piece = 0;
    for (const int axis : split.axes) {
      const int parts = mesh_->axes()[axis].size;
      piece = piece * parts + place[axis];
      const std::int64_t first = chunk_start(length, parts, place[axis]);
      start += first;
      length = chunk_start(length, parts, place[axis] + 1) - first;
    }
    if (!split.cuts.empty()) {
      start = split.cuts[piece];
      length = split.cuts[piece + 1] - start;
    }
  }
  return box;
}

std::uint64_t Layout::hash() const {
  std::uint64_t hash = mesh_ ? mesh_->hash() : 0;
  for (const Placement& placement : placements_) {
    hash = mix(mix(hash, static_cast<int>(placement.kind)), static_cast<int>(placement.reduce));
    hash = mix(hash, std::bit_cast<std::uint64_t>(placement.order + 0.0));  // -0 equals 0.
  }
  for (const Split& split : splits_) {
    hash = mix_all(mix_all(mix(hash, split.dim), split.axes), split.cuts);
  }
  return hash;
}

}  // namespace tessera
