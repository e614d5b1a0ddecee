#pragma once

#include <tessera/tensor.h>

#include <vector>

namespace tessera::nn {

/// Scales the gradients of `parameters` in place by `min(1, max_norm / (norm + 1e-6))`, and returns
/// `norm`: the 2-norm of them all, replicated. It takes one collective and reads no value, so it
/// never waits for a device. Parameters without a gradient are passed over.
///
/// The parameters may be plain or lie on several meshes. Unless one mesh holds the ranks of all
/// the others, every rank of the job must make the call. A parameter on `mesh.sub(...)` counts
/// once, since each of those parts of the mesh holds a copy.
Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm,
                       CallSite site = CallSite::here());

}  // namespace tessera::nn
