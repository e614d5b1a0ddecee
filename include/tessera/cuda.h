#pragma once

#include <cuda_runtime_api.h>
#include <tessera/error.h>

/// For the CUDA kernels of custom ops. It needs a Tessera that was built with CUDA.
///
/// Tessera and its caller may each link a CUDA runtime of their own. These calls are `static` so
/// that they always speak to the caller's.
namespace tessera {

namespace detail {

struct GpuQueue {
  int ordinal;
  cudaStream_t stream;
};

GpuQueue gpu_queue();

}  // namespace detail

/// Throws, with CUDA's reason, unless `status` is success. By default it checks the last launch.
static inline void check_cuda(cudaError_t status = cudaGetLastError()) {
  if (status != cudaSuccess) fail("CUDA failed: {}", cudaGetErrorString(status));
}

/// The stream on which a kernel must do all its work, and need not wait for it: inputs are ready
/// there, and freed arrays are reused in its order. It also makes this rank's GPU the current one.
static inline cudaStream_t cuda_stream() {
  const detail::GpuQueue queue = detail::gpu_queue();
  check_cuda(cudaSetDevice(queue.ordinal));
  return queue.stream;
}

}  // namespace tessera
