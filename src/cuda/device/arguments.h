#pragma once

#include <cstdint>

// What the host and every kernel agree on.
namespace tessera::cuda {

inline constexpr int kWarpThreads = 32;
inline constexpr int kBlockThreads = 256;

// The widest load or store of one thread.
inline constexpr int kPackBytes = 16;

// `Fault`, for kernels.
struct FaultRecord {
  static constexpr int kIndexOutOfRange = 1, kDivisionByZero = 2, kNoConvergence = 3;

  std::int32_t kind;
  std::int64_t value;
  std::int64_t bound;
};

// A positive size, with what it takes to divide a 31-bit number by it in one multiplication.
struct Divisor {
  std::int64_t value;
  std::uint32_t multiplier;
  std::uint32_t shift;
};

// One dimension that several operands step through.
template <int kOperands>
struct Axis {
  Divisor size;
  std::int64_t strides[kOperands];
};

// The positions in a shape of any rank, such as the starts of an array's rows.
template <int kOperands>
struct Positions {
  std::int64_t count;
  int rank;
  Axis<kOperands> axes[14];  // From the innermost. `Iteration` has as many at most.
};

// An array whose offsets come from `Positions`, with its stride along one more dimension.
struct Rows {
  void* data;
  std::int64_t step;
};

}  // namespace tessera::cuda
