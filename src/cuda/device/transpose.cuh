#pragma once

#include "src/cuda/device/elements.cuh"
#include "src/cuda/device/transpose.h"

namespace tessera::cuda {

// A block takes one tile.
template <class T>
void transpose(const TransposeArgs& args) {
  constexpr int kLines = kBlockThreads / kCopyTile;
  // The extra element spreads a row over all banks.
  __shared__ T by_columns[kCopyTile][kCopyTile + 1];
  const auto at = locate(args.tiles, blockIdx.x);
  const u32 across = args.tiles.axes[0].size.value, down = args.tiles.axes[1].size.value;
  const i64 columns = args.columns - i64{blockIdx.x % across} * kCopyTile;
  const i64 rows = args.rows - i64{blockIdx.x / across % down} * kCopyTile;
  const int lane = threadIdx.x % kCopyTile, first = threadIdx.x / kCopyTile;
  T values[kCopyTile / kLines] = {};
#pragma unroll
  for (int i = 0; i < kCopyTile / kLines; ++i) {
    const int column = first + i * kLines;
    if (lane < rows && column < columns) values[i] = element<T>(args.from, at[1] + lane, column);
  }
#pragma unroll
  for (int i = 0; i < kCopyTile / kLines; ++i) by_columns[first + i * kLines][lane] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCopyTile / kLines; ++i) {
    const int row = first + i * kLines;
    if (row < rows && lane < columns)
      element<T>(args.to, at[0] + lane, row) = by_columns[lane][row];
  }
}

}  // namespace tessera::cuda
