#pragma once

#include <tessera/arguments.h>
#include <tessera/extend/spec.h>

#include <functional>

namespace tessera {

class Node;

/// Where a tensor's gradient goes: to one output of a node.
struct Edge {
  std::shared_ptr<Node> node;
  int output = 0;
};

/// One step of the backward pass.
class Node {
 public:
  Node();
  virtual ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// From a gradient for each output to one for each edge of `next`; undefined ones are zero. What
  /// arrives has the output's dtype and layout, with pending axes replicated. What leaves may have
  /// any.
  virtual Tensors apply(Tensors& gradients) = 0;
  /// The whole gradient of one output, given what has arrived at each. A node whose outputs are
  /// computed from each other adds what flows inside it.
  virtual Tensor gradient_of(int output, const Tensors& arrived) { return arrived[output]; }

  /// A node is always younger than those that it feeds, and the youngest runs first.
  const std::uint64_t sequence;
  Caller caller;
  SmallVector<Edge, 3> next;
  SmallVector<Spec, 2> outputs;
  /// Pending sums may arrive in place of replicas.
  bool takes_pending = false;
  bool is_leaf = false;
};

/// A parameter, where gradients end.
class Leaf final : public Node {
 public:
  explicit Leaf(Spec spec);
  Tensors apply(Tensors& /*gradients*/) override { return {}; }

  Tensor grad;
};

/// Gives `output` a history that leads to `inputs`, if this thread records and one of them has one.
/// It serves steps that are not ops.
void record_step(const Tensor& output, const Tensors& inputs,
                 std::function<Tensors(const Tensor& gradient)> backward,
                 bool takes_pending = false);

}  // namespace tessera
