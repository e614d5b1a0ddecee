#pragma once

#include <algorithm>

#include "src/array/iteration.h"
#include "src/cpu/blocks.h"

// Cuts an `Iteration` into tiles. Dimension 0 runs along a tile's rows and dimension 1 down them.
namespace tessera::cpu {

// A set of an iteration's dimensions, a bit for each.
using DimSet = std::uint32_t;
inline constexpr DimSet kAllDims = ~DimSet{0};

inline constexpr std::int64_t kTransposedTileElements = 4096;

// Tiles of at most `elements` that are as long as they can be. Short rows share one.
inline Extent row_tiles(const Iteration& walk, std::int64_t elements) {
  const std::int64_t columns = walk.size(0);
  if (walk.rank() == 1 || columns > elements / 4) return {1, std::min(columns, elements)};
  if (columns * walk.size(1) <= elements) return {walk.size(1), columns};
  const std::int64_t rows = elements / columns;
  return {rows > 16 ? rows / 16 * 16 : rows, columns};  // Whole vectors, where that is cheap.
}

// The same, unless an operand is dense along another dimension than 0. That one then becomes
// dimension 1, and tiles are squarish, so that every operand is met in whole cache lines.
inline Extent choose_tiles(Iteration& walk, std::int64_t elements) {
  constexpr std::int64_t kSide = 64;
  for (int operand = 0; operand < walk.operands(); ++operand) {
    for (int dim = 1; dim < walk.rank() && walk.stride(operand, 0) > 1; ++dim) {
      if (walk.stride(operand, dim) != 1) continue;
      walk.swap_dims(1, dim);
      const std::int64_t columns =
          std::min(walk.size(0), kTransposedTileElements / std::min(walk.size(1), kSide) / 16 * 16);
      return {std::min(walk.size(1), kTransposedTileElements / columns), columns};
    }
  }
  return row_tiles(walk, elements);
}

inline Block first_tile(const Iteration& walk, int operand, const Array& array) {
  return {array.data(), array.dtype(), walk.stride(operand, 1), walk.stride(operand, 0)};
}

// Stands on one tile, and moves along any set of dimensions, the innermost fastest.
class TileCursor {
 public:
  TileCursor(const Iteration& walk, Extent largest) : walk_(walk), largest_(largest) {}

  std::int64_t tile_count(DimSet dims = kAllDims) const {
    std::int64_t count = 1;
    for (int dim = 0; dim < walk_.rank(); ++dim) {
      if (dims >> dim & 1) count *= tiles_along(dim);
    }
    return count;
  }

  void seek(std::int64_t tile, DimSet dims = kAllDims) {
    for (int dim = 0; dim < walk_.rank(); ++dim) {
      if (!(dims >> dim & 1)) continue;
      start_[dim] = tile == 0 ? 0 : tile % tiles_along(dim) * pace(dim);
      if (tile != 0) tile /= tiles_along(dim);
    }
  }

  // After the last tile comes the first.
  void advance(DimSet dims = kAllDims) {
    for (int dim = 0; dim < walk_.rank(); ++dim) {
      if (!(dims >> dim & 1)) continue;
      start_[dim] += pace(dim);
      if (start_[dim] < walk_.size(dim)) return;
      start_[dim] = 0;
    }
  }

  Extent extent() const {
    return {walk_.rank() == 1 ? 1 : std::min(largest_.rows, walk_.size(1) - start_[1]),
            std::min(largest_.columns, walk_.size(0) - start_[0])};
  }

  std::int64_t offset(int operand) const {
    std::int64_t sum = start_[0] * walk_.stride(operand, 0);
    for (int dim = 1; dim < walk_.rank(); ++dim) sum += start_[dim] * walk_.stride(operand, dim);
    return sum;
  }

  // This tile of an operand, from the `first_tile` of it.
  Block block(int operand, const Block& first) const {
    return {first.data + offset(operand) * size_of(first.dtype), first.dtype, first.row_stride,
            first.column_stride};
  }

  // Whether every tile of an operand starts on a cache line.
  bool is_aligned(int operand, const Block& first) const {
    auto starts = reinterpret_cast<std::intptr_t>(first.data);
    for (int dim = 0; dim < walk_.rank(); ++dim) {
      if (tiles_along(dim) > 1)
        starts |= pace(dim) * walk_.stride(operand, dim) * size_of(first.dtype);
    }
    return starts % 64 == 0;
  }

  const Iteration& walk() const { return walk_; }

 private:
  std::int64_t pace(int dim) const {
    return dim == 0 ? largest_.columns : dim == 1 ? largest_.rows : 1;
  }
  std::int64_t tiles_along(int dim) const {
    return walk_.size(dim) == pace(dim) ? 1 : (walk_.size(dim) + pace(dim) - 1) / pace(dim);
  }

  const Iteration& walk_;
  Extent largest_;
  std::int64_t start_[Iteration::kMaxDims];  // Set by `seek`.
};

}  // namespace tessera::cpu
