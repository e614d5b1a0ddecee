#pragma once

#include <tessera/extend/rule.h>

namespace tessera {

// Evenly spaced positions along one dimension.
struct Piece {
  int dim = 0;
  std::int64_t start = 0;
  std::int64_t length = 0;
  std::int64_t step = 1;
};

// What result `index` of narrow, slice, select, chunk, split or split_with_sizes takes from an
// input of `shape`.
Piece piece_of(const Arguments& args, const Shape& shape, int index);

// The order in which transpose or permute lists the input's dimensions.
Dims permutation_of(const Arguments& args, int rank);

// Whether `cat` passes over a tensor whatever the others' shapes, as PyTorch does.
inline bool is_placeholder(const Shape& shape) { return shape == Shape{0}; }

}  // namespace tessera
