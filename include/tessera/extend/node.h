#pragma once

#include <tessera/arguments.h>
#include <tessera/extend/spec.h>

#include <functional>

namespace tessera {

class Node;
class Storage;
struct Hooks;
struct Queues;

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
  /// any. Under `create_graph` this thread records in here.
  virtual Tensors apply(Tensors& gradients) = 0;
  /// Frees what was saved. It follows `apply` unless the graph is retained.
  virtual void release() {}
  /// The whole gradient of one output, given what has arrived at each. A node whose outputs are
  /// computed from each other adds what flows inside it.
  virtual Tensor gradient_of(int output, const Tensors& arrived) { return arrived[output]; }

  /// A node is always younger than those that it feeds, and the youngest runs first.
  const std::uint64_t sequence;
  Caller caller;
  SmallVector<Edge, 3> next;
  SmallVector<Spec, 2> outputs;
  /// The streams of the forward step, on which this one runs too; null for the default ones.
  std::shared_ptr<const Queues> queues;
  /// Null until a hook is registered.
  std::shared_ptr<Hooks> hooks;
  /// If not, `apply` is never recorded, and differentiating what it gave is an error.
  bool has_second_derivative = true;
  /// Pending sums may arrive in place of replicas.
  bool takes_pending = false;
  bool is_leaf = false;
};

/// A tensor that a node keeps for its gradient.
class SavedTensor {
 public:
  SavedTensor() = default;
  /// `used` is `given`, or the resolved copy that was read in its place.
  SavedTensor(const TensorImpl& given, const TensorImpl& used);

  /// False for a default-made one.
  bool defined() const { return tensor_.defined() || remake_; }
  /// Whether the tensor has been written to since.
  bool was_changed() const;
  /// Its values, without history. They may have to be gathered or computed again.
  Tensor values() const;
  /// Copies it if it lies in `storage`, which the op's own result is about to overwrite.
  void rescue_from(const Storage& storage);

 private:
  Tensor tensor_;
  std::shared_ptr<const std::function<Tensor()>> remake_;
  /// The memory that the user can write to, which a resolved copy is not.
  std::weak_ptr<Storage> watched_;
  std::uint64_t version_ = 0;
};

/// Gives `output` a history that leads to `inputs`, if this thread records and one of them has one.
/// It serves steps that are not ops.
void record_step(const Tensor& output, const Tensors& inputs,
                 std::function<Tensors(const Tensor& gradient)> backward,
                 bool takes_pending = false);

}  // namespace tessera
