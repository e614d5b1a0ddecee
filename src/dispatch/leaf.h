#pragma once

#include <mutex>
#include <string>

#include "src/dispatch/tensor_impl.h"

namespace tessera {

// A parameter, where gradients end.
class Leaf final : public Node {
 public:
  explicit Leaf(Spec spec);
  Tensors apply(Tensors& /*gradients*/) override { return {}; }

  // Counts the parameters of its mesh from 1, alike on all members. It is 0 for a plain one.
  std::uint64_t number = 0;
  std::string name;

  // Threads may share a parameter, and modes may look at its gradient while it is added to.
  std::recursive_mutex mutex;
  Tensor grad;
  // The sum of the terms that `AccumulateGradients` has kept out of `grad`.
  Tensor deferred;
};

// Null unless the tensor is a parameter.
inline Leaf* leaf_of(const TensorImpl& tensor) {
  Node* node = tensor.edge.node.get();
  return node != nullptr && node->is_leaf ? static_cast<Leaf*>(node) : nullptr;
}

}  // namespace tessera
