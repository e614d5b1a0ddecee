#pragma once

#include "src/cuda/device/arguments.h"

namespace tessera::cuda {

// The entries that a block sorts in shared memory.
inline constexpr int kBlockEntries = 2048;

// For each row, `count` sorted runs of `length` entries. An entry is a value's key and its
// position.
struct Runs {
  void* entries;
  std::int64_t count, length;
};

// A selection first turns each tile of a row into a run, and then merges pairs of runs. The step
// that leaves one run has no `to.entries`, and writes the indices.
struct SelectionArgs {
  enum Operand { kIn, kIndices, kOperands };

  Positions<kOperands> rows;
  Rows in, indices;
  std::int64_t length, start;
  bool is_descending, is_nan_first;
  int tile;
  int team;       // For `find_first`.
  int kept_tile;  // For `sort_tiles`: the power of two that covers `to.length`.
  Runs from, to;
};

}  // namespace tessera::cuda
