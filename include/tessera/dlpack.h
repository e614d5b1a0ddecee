#pragma once

#include <tessera/tensor.h>

struct DLManagedTensor;  // From <dlpack/dlpack.h>, of any version.

/// Plain tensors to and from other libraries, on the CPU or this rank's GPU, without copying.
/// `to_local` and `from_local` cross to sharded ones. Gradients do not flow.
namespace tessera {

/// Shares the memory of `tensor` until the receiver calls the result's `deleter`, which it may do
/// once its own work on the memory has ended. Returns when the values are ready for any stream.
DLManagedTensor* to_dlpack(const Tensor& tensor, CallSite site = CallSite::here());

/// Takes `managed` over, unless it throws, and calls its `deleter` once no tensor or kernel uses
/// the memory. The values must be ready, or ordered before later work on `cuda_stream()`. What
/// `from_blob` says of strides, alignment and writes holds here too.
Tensor from_dlpack(DLManagedTensor* managed, CallSite site = CallSite::here());

}  // namespace tessera
