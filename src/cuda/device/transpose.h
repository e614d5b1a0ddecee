#pragma once

#include "src/cuda/device/arguments.h"

namespace tessera::cuda {

inline constexpr int kCopyTile = 32;

// Matrices of `rows` by `columns`. `to` has dense rows, and `from` dense columns.
struct TransposeArgs {
  Positions<2> tiles;  // Across, down, and then over the matrices.
  Rows to, from;
  std::int64_t rows, columns;
};

}  // namespace tessera::cuda
