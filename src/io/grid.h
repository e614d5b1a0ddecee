#pragma once

#include <tessera/extend/spec.h>

#include <functional>
#include <vector>

namespace tessera::io {

// Visits every index of `shape` in row-major order.
void for_each_index(const Shape& shape, const std::function<void(const Dims&)>& visit);

// `box` as seen from a corner at `origin`.
Box relative_to(Box box, const Dims& origin);

// A tensor cut into pieces, each of which one rank writes.
struct Grid {
  // For each dimension, rising from 0 to its size.
  std::vector<std::vector<std::int64_t>> cuts;
  // For each piece, in row-major order. A tensor without elements has none.
  std::vector<std::int64_t> writers;

  // Gives each piece of a tensor without pending axes to a rank that holds it. Replicas share large
  // parts, cutting `outer_dim` if it is long enough, and take small ones by `turn`. All of `ranks`
  // hold a plain tensor.
  static Grid divide(const TensorSpec& spec, const std::vector<int>& ranks, int outer_dim,
                     std::size_t turn);

  Box piece(std::size_t index) const;
  // Visits the pieces that meet `box`, each with what it has in common with it.
  void for_each_meeting(const Box& box,
                        const std::function<void(std::size_t, const Box&)>& visit) const;
};

}  // namespace tessera::io
