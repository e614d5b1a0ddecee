#pragma once

#include <algorithm>
#include <bit>

#include "src/array/iteration.h"
#include "src/cuda/device/arguments.h"

// How arrays are described to kernels, and spread over their threads.
namespace tessera::cuda {

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t unit) {
  return (count + unit - 1) / unit;
}

// The least power of two that is not below `count`.
constexpr std::int64_t covering(std::int64_t count) {
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(count));
}

// The size of a team of neighbours for a row that has work for so many threads.
constexpr int team_covering(std::int64_t threads) {
  return static_cast<int>(std::min<std::int64_t>(covering(threads), kBlockThreads));
}

// The same for interleaved teams, which must leave room in the block for a warp's worth of rows.
constexpr int interleaved_team(std::int64_t rows, std::int64_t threads) {
  return std::min(team_covering(threads),
                  kBlockThreads / std::min(team_covering(rows), kWarpThreads));
}

// Enough blocks to give each of `count` items a thread.
constexpr std::int64_t blocks_for(std::int64_t count) { return divide_up(count, kBlockThreads); }

Divisor divisor(std::int64_t size);

// Every position of a simplified walk, whose innermost dimension is taken `width` at a time.
template <int kOperands>
Positions<kOperands> positions_of(const Iteration& walk, int width = 1) {
  Positions<kOperands> positions{walk.count() / width, walk.rank(), {}};
  for (int dim = 0; dim < walk.rank(); ++dim) {
    const int unit = dim == 0 ? width : 1;
    positions.axes[dim].size = divisor(walk.size(dim) / unit);
    for (int i = 0; i < kOperands; ++i) positions.axes[dim].strides[i] = walk.stride(i, dim) * unit;
  }
  return positions;
}

// An array that was left out gives null.
inline Rows rows_of(const Array& array, int dim) {
  return {array.data(), array ? array.stride(dim) : 0};
}

// Whether neighbouring rows lie closer in memory than a row's own elements, which are `step` apart.
// Neighbouring threads should then take a row each. It looks at operand 0.
inline bool rows_interleave(const Iteration& rows, std::int64_t step) {
  return rows.size(0) >= 8 && rows.stride(0, 0) < step;
}

// How many elements a thread moves at once, where it can.
constexpr int pack_width(DType dtype) {
  return static_cast<int>(std::min<std::int64_t>(kPackBytes / size_of(dtype), 8));
}

inline bool is_aligned(const void* address, std::int64_t bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

// Whether an operand is dense along a walk's dimension 0, and steps by whole packs along the rest.
bool steps_by_packs(const Iteration& walk, int operand, int width);

// Whether, besides, it starts at a pack.
inline bool lies_in_packs(const Array& array, const Iteration& walk, int operand, int width) {
  return is_aligned(array.data(), width * size_of(array.dtype())) &&
         steps_by_packs(walk, operand, width);
}

// The integers of a dtype's size. Kernels that only move elements share their code through it.
constexpr DType bits_dtype(DType dtype) {
  const std::int64_t size = size_of(dtype);
  return size == 8 ? i64 : size == 4 ? i32 : size == 2 ? i16 : u8;
}

}  // namespace tessera::cuda
