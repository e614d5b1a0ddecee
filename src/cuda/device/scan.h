#pragma once

#include "src/cuda/device/arguments.h"

namespace tessera::cuda {

// Each row is cut into parts, and a team of at most a warp takes each part.
struct ScanArgs {
  enum Operand { kIn, kOut, kCarry, kOperands };

  Positions<kOperands> rows;
  Rows in, out;
  const void* carry;
  // [parts, rows], or null for one part. `sum_parts` writes each part's total. `scan` reads their
  // running sums.
  void* totals;
  std::int64_t length, part_length, parts;
  int team;
};

}  // namespace tessera::cuda
