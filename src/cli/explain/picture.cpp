#include "src/cli/explain/picture.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

namespace tessera::cli {
namespace {

constexpr std::int64_t kMostRows = 8;
constexpr std::int64_t kMostColumns = 8;
constexpr std::int64_t kMostPanels = 4;
constexpr std::size_t kMostListed = 4;

// Pale colours, whose hues step by the golden angle so that neighbours differ.
std::array<int, 3> colour_of(int rank) {
  constexpr double kTurn = 6.283185307179586;
  const double hue = 0.58 + 0.381966 * rank;
  std::array<int, 3> colour = {};
  for (int i = 0; i < 3; ++i) colour[i] = int(208 + 44 * std::cos(kTurn * (hue - i / 3.0)));
  return colour;
}

// All of `count` items, or the first two and the last.
template <class TextOf>
std::string abridged(std::size_t count, std::string_view separator, std::size_t most,
                     const TextOf& text_of) {
  std::vector<std::string> items;
  for (std::size_t i = 0; i < (count > most ? most / 2 : count); ++i) items.push_back(text_of(i));
  if (count > most) items.insert(items.end(), {"…", text_of(count - 1)});
  return fmt::format("{}", fmt::join(items, separator));
}

class Drafter {
 public:
  explicit Drafter(const TensorSpec& spec) : spec_(spec), mesh_(spec.layout.mesh()) {
    for (int axis = 0; axis < mesh_.ndim(); ++axis) {
      const Placement& placement = spec.layout.placements()[axis];
      if (mesh_.size(axis) == 1 || placement.is_shard()) continue;
      (placement.is_pending() ? pending_axes_ : replica_axes_).push_back(axis);
    }
  }

  Picture::Ruler ruler(int dim, std::int64_t most) const {
    if (dim < 0) return {};
    Picture::Ruler ruler{dim, fmt::format("dim {}", dim), {}};
    if (const Split* split = spec_.layout.split_of(dim)) {
      ruler.caption += " over " + axes_text(mesh_, split->axes);
    }
    const std::vector<std::int64_t> cuts = spec_.layout.cuts(spec_.shape, dim);
    const std::int64_t count = std::ssize(cuts) - 1;
    for (std::int64_t piece = 0; piece < count; ++piece) {
      const bool is_gap = count > most && piece == std::min<std::int64_t>(most - 2, 3);
      const std::int64_t begin = cuts[piece];
      if (is_gap) piece = count - 2;
      ruler.bands.push_back({piece, begin, cuts[piece + 1], is_gap});
    }
    return ruler;
  }

  // Sets the coordinates along the axes that shard `dim`.
  void go_to(Dims& place, int dim, std::int64_t piece) const {
    if (const Split* split = spec_.layout.split_of(dim)) spread(place, split->axes, piece);
  }

  Picture::Cell cell(const Dims& place) const {
    const int first = mesh_.rank_at(place);
    const Shape shape = spec_.box(first).shape;
    const bool is_empty = shape.numel() == 0;
    const bool is_shared = !replica_axes_.empty() || !pending_axes_.empty();
    return {(is_shared ? "ranks " : "rank ") + holders(place),
            is_empty            ? "empty"
            : shape.rank() == 0 ? "scalar"
            : shape.rank() == 1 ? fmt::format("{}", shape)
                                : fmt::format("{}", fmt::join(shape, "×")),
            colour_of(first), is_empty};
  }

  std::int64_t size_of_axes(const std::vector<int>& axes) const {
    std::int64_t size = 1;
    for (const int axis : axes) size *= mesh_.size(axis);
    return size;
  }

  // Sets the coordinates along `axes` to those of position `index`, last axis fastest.
  void spread(Dims& place, const std::vector<int>& axes, std::int64_t index) const {
    for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
      place[*axis] = index % mesh_.size(*axis);
      index /= mesh_.size(*axis);
    }
  }

  std::vector<std::string> notes() const {
    std::vector<std::string> notes;
    if (!replica_axes_.empty()) {
      notes.push_back(fmt::format("Replicated over {}: {} copies.", axes_text(mesh_, replica_axes_),
                                  size_of_axes(replica_axes_)));
    }
    if (!pending_axes_.empty()) {
      const Placement pending = *spec_.layout.pending();
      notes.push_back(fmt::format(
          "Pending over {}: the value is the {} of {} parts.", axes_text(mesh_, pending_axes_),
          pending.kind == Placement::Kind::norm_partial ? fmt::format("{}-norm", pending.order)
                                                        : to_string(pending.reduce),
          size_of_axes(pending_axes_)));
    }
    std::int64_t least = size_of(spec_.dtype);
    std::int64_t most = least;
    for (int dim = 0; dim < spec_.rank(); ++dim) {
      const std::vector<std::int64_t> cuts = spec_.layout.cuts(spec_.shape, dim);
      std::vector<std::int64_t> sizes;
      for (std::size_t i = 1; i < cuts.size(); ++i) sizes.push_back(cuts[i] - cuts[i - 1]);
      least *= *std::min_element(sizes.begin(), sizes.end());
      most *= *std::max_element(sizes.begin(), sizes.end());
    }
    const std::string whole = bytes_text(spec_.numel() * size_of(spec_.dtype));
    notes.push_back(bytes_text(least) == bytes_text(most)
                        ? fmt::format("Each rank holds {} of {}.", bytes_text(most), whole)
                        : fmt::format("Ranks hold {} to {} of {}.", bytes_text(least),
                                      bytes_text(most), whole));
    return notes;
  }

 private:
  // Commas part replicas, and `+` the parts of a pending value.
  std::string holders(Dims place) const {
    const std::size_t parts = size_of_axes(pending_axes_);
    const std::size_t copies = size_of_axes(replica_axes_);
    const auto rank_of = [&](std::size_t copy, std::size_t part) {
      spread(place, replica_axes_, copy);
      spread(place, pending_axes_, part);
      return mesh_.rank_at(place);
    };
    bool is_run = parts == 1 && copies > 2;
    for (std::size_t copy = 1; is_run && copy < copies; ++copy) {
      is_run = rank_of(copy, 0) == rank_of(copy - 1, 0) + 1;
    }
    if (is_run) return fmt::format("{}-{}", rank_of(0, 0), rank_of(copies - 1, 0));
    return abridged(copies, parts == 1 ? "," : ", ", parts == 1 ? kMostListed : 2, [&](auto copy) {
      return abridged(parts, "+", kMostListed,
                      [&](auto part) { return std::to_string(rank_of(copy, part)); });
    });
  }

  const TensorSpec& spec_;
  const Mesh& mesh_;
  std::vector<int> replica_axes_;
  std::vector<int> pending_axes_;
};

// The last two sharded dimensions, or failing those the last of the others.
std::array<int, 2> dims_to_draw(const TensorSpec& spec) {
  std::vector<int> dims;
  for (const bool is_sharded : {true, false}) {
    for (int dim = spec.rank() - 1; dim >= 0; --dim) {
      if ((spec.layout.split_of(dim) != nullptr) == is_sharded) dims.push_back(dim);
    }
  }
  dims.resize(2, -1);
  return {std::min(dims[0], dims[1]), std::max(dims[0], dims[1])};
}

// `[0:4, :, :]`: what a rank holds of the dimensions that are not drawn.
std::string slice_text(const TensorSpec& spec, int rank, const std::array<int, 2>& drawn) {
  const Box box = spec.box(rank);
  std::vector<std::string> ranges(spec.rank(), ":");
  for (const Split& split : spec.layout.splits()) {
    const int dim = split.dim;
    if (dim == drawn[0] || dim == drawn[1]) continue;
    ranges[dim] = fmt::format("{}:{}", box.start[dim], box.start[dim] + box.shape[dim]);
  }
  return fmt::format("[{}]", fmt::join(ranges, ", "));
}

Picture::Panel panel_at(const Picture& picture, const Drafter& drafter, Dims place) {
  Picture::Panel panel;
  for (const Picture::Band& row : picture.rows.bands) {
    std::vector<Picture::Cell>& cells = panel.cells.emplace_back();
    for (const Picture::Band& column : picture.columns.bands) {
      drafter.go_to(place, picture.rows.dim, row.piece);
      drafter.go_to(place, picture.columns.dim, column.piece);
      const char* dots = !row.is_gap ? "…" : column.is_gap ? "⋱" : "⋮";
      cells.push_back(row.is_gap || column.is_gap ? Picture::Cell{dots, "", {}, true}
                                                  : drafter.cell(place));
    }
  }
  return panel;
}

}  // namespace

Picture::Picture(const TensorSpec& spec)
    : title(fmt::format("{} on mesh {}", spec, spec.layout.mesh())) {
  const Mesh& mesh = spec.layout.mesh();
  const Drafter drafter(spec);
  const std::array<int, 2> drawn = dims_to_draw(spec);
  notes = drafter.notes();

  // The last rank has the longest number, and the first usually the largest part.
  Dims last = mesh.coordinates_of(mesh.ranks()[0]);
  std::vector<int> panel_axes;
  for (const Split& split : spec.layout.splits()) {
    drafter.spread(last, split.axes, drafter.size_of_axes(split.axes) - 1);
    if (split.dim == drawn[0] || split.dim == drawn[1]) continue;
    panel_axes.insert(panel_axes.end(), split.axes.begin(), split.axes.end());
  }
  const int cell_width = 3 + std::max(width_of(drafter.cell(last).holders),
                                      width_of(drafter.cell(Dims(mesh.ndim())).extent));
  rows = drafter.ruler(drawn[0], kMostRows);
  columns =
      drafter.ruler(drawn[1], std::clamp<std::int64_t>(kPageWidth / cell_width, 3, kMostColumns));

  const std::int64_t count = drafter.size_of_axes(panel_axes);
  for (std::int64_t index = 0; index < count; ++index) {
    if (count > kMostPanels && index == 1) index = count - 1;
    Dims place(mesh.ndim());
    drafter.spread(place, panel_axes, index);
    panels.push_back(panel_at(*this, drafter, place));
    if (count == 1) continue;
    panels.back().caption =
        fmt::format("{}, slice {} of {} over {}", slice_text(spec, mesh.rank_at(place), drawn),
                    index + 1, count, axes_text(mesh, panel_axes));
  }
}

}  // namespace tessera::cli
