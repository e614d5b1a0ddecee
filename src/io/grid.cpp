#include "src/io/grid.h"

#include <algorithm>
#include <numeric>

#include "src/layout/hash.h"

namespace tessera::io {
namespace {

using Cuts = std::vector<std::int64_t>;

constexpr std::int64_t kSmallestShare = 256 << 10;

// The number of the interval that holds `position`.
std::int64_t interval_at(const Cuts& cuts, std::int64_t position) {
  return std::upper_bound(cuts.begin(), cuts.end(), position) - cuts.begin() - 1;
}

std::size_t piece_at(const Grid& grid, const Dims& position) {
  std::size_t index = 0;
  for (int dim = 0; dim < position.rank(); ++dim) {
    index = index * (grid.cuts[dim].size() - 1) + interval_at(grid.cuts[dim], position[dim]);
  }
  return index;
}

std::size_t piece_count(const Grid& grid) {
  std::size_t count = 1;
  for (const Cuts& cuts : grid.cuts) count *= cuts.size() - 1;
  return count;
}

// Each interval in `parts` even ones, or fewer if it is too short.
Cuts refined(const Cuts& cuts, std::int64_t parts) {
  Cuts finer = {0};
  for (std::size_t i = 1; i < cuts.size(); ++i) {
    const std::int64_t length = cuts[i] - cuts[i - 1];
    for (std::int64_t part = 0; part < std::min(parts, length); ++part) {
      finer.push_back(finer.back() + length / parts + (part < length % parts ? 1 : 0));
    }
  }
  return finer;
}

}  // namespace

void for_each_index(const Shape& shape, const std::function<void(const Dims&)>& visit) {
  Dims index(shape.size());
  for (std::int64_t left = shape.numel(); left > 0; --left) {
    visit(index);
    for (int dim = shape.rank() - 1; dim >= 0 && ++index[dim] == shape[dim]; --dim) index[dim] = 0;
  }
}

Box relative_to(Box box, const Dims& origin) {
  for (int dim = 0; dim < origin.rank(); ++dim) box.start[dim] -= origin[dim];
  return box;
}

Grid Grid::divide(const TensorSpec& spec, const std::vector<int>& ranks, int outer_dim,
                  std::size_t turn) {
  Grid parts;
  Shape largest;
  for (int dim = 0; dim < spec.rank(); ++dim) {
    Cuts& cuts = parts.cuts.emplace_back(spec.layout.cuts(spec.shape, dim));
    cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
    Cuts lengths(cuts.size());
    std::adjacent_difference(cuts.begin(), cuts.end(), lengths.begin());
    largest.push_back(*std::max_element(lengths.begin(), lengths.end()));
  }
  if (spec.numel() == 0) return parts;

  std::vector<std::vector<int>> holders(piece_count(parts));
  for (const int member : spec.layout.has_mesh() ? spec.layout.mesh().ranks() : ranks) {
    const Box box = spec.layout.box(spec.shape, member);
    if (box.shape.numel() > 0) holders[piece_at(parts, box.start)].push_back(member);
  }

  Grid grid = parts;
  const std::int64_t replicas = std::ssize(holders[0]);
  const std::int64_t shares =
      std::min(replicas, largest.numel() * size_of(spec.dtype) / kSmallestShare);
  std::int64_t dim = outer_dim;
  if (shares > 1) {
    if (largest[dim] < shares) {
      dim = std::max_element(largest.begin(), largest.end()) - largest.begin();
    }
    grid.cuts[dim] = refined(parts.cuts[dim], shares);
  }
  for (std::size_t index = 0, count = piece_count(grid); index < count; ++index) {
    const Dims start = grid.piece(index).start;
    const std::uint64_t share = shares > 1 ? interval_at(grid.cuts[dim], start[dim]) : 0;
    grid.writers.push_back(holders[piece_at(parts, start)][(mix(0, turn) + share) % replicas]);
  }
  return grid;
}

Box Grid::piece(std::size_t index) const {
  Box box{Dims(cuts.size()), Shape(cuts.size())};
  for (int dim = box.shape.rank() - 1; dim >= 0; --dim) {
    const std::size_t interval = index % (cuts[dim].size() - 1);
    index /= cuts[dim].size() - 1;
    box.start[dim] = cuts[dim][interval];
    box.shape[dim] = cuts[dim][interval + 1] - box.start[dim];
  }
  return box;
}

void Grid::for_each_meeting(const Box& box,
                            const std::function<void(std::size_t, const Box&)>& visit) const {
  if (box.shape.numel() == 0) return;
  const int rank = box.shape.rank();
  Dims first(rank);
  Shape counts(rank);
  for (int dim = 0; dim < rank; ++dim) {
    first[dim] = interval_at(cuts[dim], box.start[dim]);
    counts[dim] = interval_at(cuts[dim], box.start[dim] + box.shape[dim] - 1) - first[dim] + 1;
  }
  for_each_index(counts, [&](const Dims& index) {
    Box common = box;
    for (int dim = 0; dim < rank; ++dim) {
      const std::int64_t* interval = &cuts[dim][first[dim] + index[dim]];
      common.start[dim] = std::max(box.start[dim], interval[0]);
      common.shape[dim] =
          std::min(box.start[dim] + box.shape[dim], interval[1]) - common.start[dim];
    }
    visit(piece_at(*this, common.start), common);
  });
}

}  // namespace tessera::io
