#pragma once

#include "src/cuda/device/factorization.h"
#include "src/cuda/device/primitives.cuh"

namespace tessera::cuda {

// Reports floats that are not finite, and statuses of cuSOLVER that are not zero. It clears them,
// so that an iteration over the floats is sure to end.
template <class T>
void screen(const ScreenArgs& args) {
  if (global_thread() >= args.count) return;
  T& value = static_cast<T*>(args.values)[global_thread()];
  if (kIsFloating<T> ? value - value == 0 : value == 0) return;
  value = 0;
  report(args.fault, FaultRecord::kNoConvergence);
}

// Back substitution, with a block for each column of the sides.
template <class T>
void solve_upper(const SolveArgs& args) {
  const i64 size = args.size;
  T* side = static_cast<T*>(args.sides) + blockIdx.x * size;
  const T* upper = static_cast<const T*>(args.upper) + blockIdx.x / args.columns * size * size;
  for (i64 j = size - 1; j > 0; --j) {
    const T solved = side[j] / upper[j * size + j];
    for (i64 i = threadIdx.x; i < j; i += blockDim.x) side[i] -= upper[j * size + i] * solved;
    __syncthreads();
  }
  for (i64 i = threadIdx.x; i < size; i += blockDim.x) side[i] /= upper[i * size + i];
}

}  // namespace tessera::cuda
