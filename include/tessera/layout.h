#pragma once

#include <tessera/mesh.h>
#include <tessera/placement.h>
#include <tessera/shape.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

/// A placement, with the name of its axis or without.
struct AxisPlacement {
  AxisPlacement(Placement placement) : placement(placement) {}
  AxisPlacement(std::string_view axis, Placement placement) : axis(axis), placement(placement) {}

  std::string_view axis;
  Placement placement;
};

/// How one dimension is cut into pieces.
struct Split {
  int dim = 0;
  /// The mesh axes that shard it, outermost first. Pieces are numbered with the last fastest.
  std::vector<int> axes;
  /// Piece `i` is `[cuts[i], cuts[i + 1])`. Empty for the default: `torch.chunk`, axis by axis.
  std::vector<std::int64_t> cuts;

  bool operator==(const Split&) const = default;
};

/// A rectangular part of a tensor.
struct Box {
  Dims start;
  Shape shape;

  bool operator==(const Box&) const = default;
};

/// A mesh, a placement for each of its axes, and where each sharded dimension is cut.
/// All pending axes of one layout use the same combiner, so that their order cannot matter.
class Layout {
 public:
  /// The layout of a plain tensor, which has no mesh.
  Layout() = default;
  /// `{mesh, {Shard(0), Replicate()}}`, or by name `{mesh, {{"tp", Shard(1)}}}`, where the axes
  /// that are left out are replicated.
  Layout(const Mesh& mesh, std::initializer_list<AxisPlacement> placements);
  Layout(const Mesh& mesh, std::vector<Placement> placements);

  /// Replicated along every axis.
  static Layout replicated(const Mesh& mesh);

  /// This layout with `dim` cut at `cuts`: one point more than there are pieces, from 0 to the
  /// size of the dimension, never falling.
  Layout with_cuts(int dim, std::vector<std::int64_t> cuts) const;
  /// This layout with the axes that shard `dim` nested as in `axes`, outermost first.
  Layout with_order(int dim, const std::vector<int>& axes) const;
  /// This layout with another placement on one axis. Other dimensions keep their cuts.
  Layout with(int axis, Placement placement) const;
  /// This layout with its pending axes replicated.
  Layout resolved() const;
  /// This layout as a tensor of `shape` has it: negative dims wrapped and default cuts dropped.
  /// Throws if it does not fit. The calls below that take a shape need a fitted layout.
  Layout fitted(const Shape& shape) const;

  /// False for a plain tensor.
  bool has_mesh() const { return mesh_.has_value(); }
  /// Throws for a plain tensor.
  const Mesh& mesh() const;
  /// One for each mesh axis.
  const std::vector<Placement>& placements() const { return placements_; }
  /// One for each sharded dimension, in the order of the dimensions.
  const std::vector<Split>& splits() const { return splits_; }
  /// The split of `dim`, or null if it is whole.
  const Split* split_of(int dim) const;
  /// The placement of the pending axes, if there are any.
  std::optional<Placement> pending() const;
  /// Whether every member holds the whole value. True for a plain tensor.
  bool is_replicated() const;

  /// The cut points of `dim`, default ones too; `{0, size}` if it is whole.
  std::vector<std::int64_t> cuts(const Shape& shape, int dim) const;
  /// The part of a tensor of `shape` that `rank` holds. It must be a member.
  Box box(const Shape& shape, int rank) const;

  /// Equal for equal layouts, on every rank.
  std::uint64_t hash() const;
  bool operator==(const Layout&) const = default;

 private:
  Split& sharded(int dim);

  std::optional<Mesh> mesh_;
  std::vector<Placement> placements_;
  std::vector<Split> splits_;
};

/// The placements, such as `S0,P(max)`, or `plain`. Cuts that are not the default follow the
/// dimension's innermost axis, `S0[0:3:10]`; an order that is not the mesh's is written with
/// each axis's depth, `S0@1,S0@0`.
std::string to_string(const Layout& layout);

/// The inverse of `to_string`. A mistake is answered with its place and the nearest valid word.
Layout parse_layout(const Mesh& mesh, std::string_view text);

}  // namespace tessera

TESSERA_PRINTS_AS_TEXT(tessera::Layout);
