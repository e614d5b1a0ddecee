#pragma once

#include <tessera/arguments.h>

/// The ways into, between and out of layouts. Gradients flow back through all of them.
namespace tessera {

struct DistributeOptions {
  /// The one rank that holds the tensor. What the others pass is ignored, and may be `{}`.
  std::optional<int> from_rank = {};
};

/// A copy of the plain tensor `whole` under `layout`, on the mesh's device. By default every rank
/// holds the same tensor and nothing is sent.
Tensor distribute(TensorArg whole, const Layout& layout, const DistributeOptions& options = {});

/// `input` under another layout, on its own mesh or another. It is `input` itself if that has the
/// layout already, and otherwise a copy.
Tensor redistribute(TensorArg input, const Layout& layout);

struct FullTensorOptions {
  /// The one rank that receives the tensor. The others get an undefined one, and no gradient flows.
  std::optional<int> to_rank = {};
};

/// A plain copy of the whole tensor, on every member of its mesh.
Tensor full_tensor(TensorArg input, const FullTensorOptions& options = {});

struct FromLocalOptions {
  /// The global shape. With it the parts must have the sizes that `layout` gives them; without it
  /// the ranks exchange their sizes, and may cut as they like.
  std::optional<Shape> shape = {};
  /// Whether replicas compare a hash of their values. With a `shape` and nothing to compare,
  /// nothing is sent.
  bool check_replicas = true;
};

/// The tensor whose part on this rank is `local`, sharing its memory. It is the adjoint of
/// `to_local`: the gradient of a replica comes back as one term of a sum over the ranks.
Tensor from_local(TensorArg local, const Layout& layout, const FromLocalOptions& options = {});

/// This rank's part, sharing its memory. The result is rank-local: it meets sharded tensors again
/// only through `from_local`. The gradients of a replica's copies add up. Pending parts of a
/// 16-bit tensor may be f32.
Tensor to_local(TensorArg input);

/// This rank's part under `layout`, redistributing first if need be.
Tensor to_local(TensorArg input, const Layout& layout);

}  // namespace tessera
