#pragma once

#include <functional>
#include <vector>

#include "strategies/cost.h"

namespace tessera::routing {

// Arithmetic on the positions of a mesh, which index `Mesh::ranks`. A position is a sum of one
// offset for each axis, so positions along disjoint sets of axes add up.
class Positions {
 public:
  explicit Positions(const Mesh& mesh);

  int of_rank(int rank) const;
  int rank_at(int position) const { return ranks_[position]; }
  int coordinate(int position, int axis) const { return position / strides_[axis] % sizes_[axis]; }
  int stride(int axis) const { return strides_[axis]; }
  int size(int axis) const { return sizes_[axis]; }

  // The axes that have more than one rank. The others make no difference to any plan.
  AxisSet real_axes() const { return real_axes_; }
  // The number of positions along `axes`.
  int count(AxisSet axes) const;
  // `position` with its coordinates off `axes` set to 0.
  int along(AxisSet axes, int position) const;
  // The positions along `axes` in mesh order, and where in that list `position` comes.
  std::vector<int> offsets(AxisSet axes) const;
  int index(AxisSet axes, int position) const;
  // The ranks that differ from the one at `position` only along `axes`, in mesh order.
  std::vector<int> ranks_along(AxisSet axes, int position) const;

  // Whether no two ranks that differ only along `axes` are on different hosts.
  bool stays_on_hosts(AxisSet axes) const;
  // A guess at the same from the mesh's corners, in a time that does not depend on its size.
  bool corners_share_host(AxisSet axes) const;

 private:
  const Mesh& mesh_;
  const std::vector<int>& ranks_;
  SmallVector<int, 6> sizes_;
  SmallVector<int, 6> strides_;
  AxisSet real_axes_ = 0;
};

constexpr AxisSet axis_bit(int axis) { return AxisSet{1} << axis; }

// `axis 'tp'`, or `axes 'dp' and 'tp'`.
std::string name_axes(const Mesh& mesh, AxisSet axes);

// The cells into which a layout cuts its tensor. A cell is named by the position of its holder
// along the axes that shard.
class Grid : public Positions {
 public:
  // One sharded dimension, with its real axes alone.
  struct Ruler {
    int dim = 0;
    SmallVector<int, 4> axes;
    std::vector<std::int64_t> cuts;
  };

  explicit Grid(const TensorSpec& spec);

  const std::vector<Ruler>& rulers() const { return rulers_; }
  const Ruler* ruler_of(int dim) const;
  // The piece of a sharded dimension that a position holds.
  int piece(const Ruler& ruler, int position) const;
  Box box(int position) const;
  // The number of elements in the largest cell.
  std::int64_t largest_cell() const;

  // Visits the cells that share elements with `box`, in row-major order, with what they share.
  void for_each_cell(const Box& box, const std::function<void(int, const Box&)>& visit) const;

  // Real axes, by placement.
  AxisSet replicated = 0;
  AxisSet sharded = 0;
  AxisSet pending = 0;

 private:
  void visit_cells(std::size_t depth, int cell, const Box& box, Box& shared,
                   const std::function<void(int, const Box&)>& visit) const;

  const Shape& shape_;
  std::vector<Ruler> rulers_;
};

// The half-open range of part `index` when `count` things are dealt evenly to `parts`.
struct Share {
  Share(std::int64_t count, std::int64_t index, std::int64_t parts)
      : begin(count / parts * index + std::min(index, count % parts)),
        end(begin + count / parts + (index < count % parts ? 1 : 0)) {}

  std::int64_t size() const { return end - begin; }

  std::int64_t begin;
  std::int64_t end;
};

}  // namespace tessera::routing
