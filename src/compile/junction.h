#pragma once

#include "src/compile/graph.h"

namespace tessera::compiler {

// Where an op multiplies rows by one matrix.
struct Factors {
  // Nothing for any other op.
  static std::optional<Factors> of(const Graph& graph, const Operation& operation);

  // Operands.
  int rows;
  int matrix;
  // Whether the matrix is given as [out, in].
  bool is_transposed;
};

// Makes the gradient of a value that products read. Eagerly each product makes a term of its own,
// and the terms are added afterwards. Here they hand on their factors, and each product is added to
// those before it as it is made.
//
// Its outputs come in pairs, the gradient of a product's result and the product's matrix, so it
// keeps nothing from one backward pass to the next.
class Junction final : public Node {
 public:
  // What becomes of the sum.
  enum class Onward : std::uint8_t {
    // It goes to the value's node.
    delivered,
    // The value comes from a group, which gets no other gradient. The junction stands in for the
    // group's node, and the last product leads its pass.
    consumed,
    // The same, where the group also hands the sum on as it is.
    kept,
  };

  Junction(const Tensor& value, Onward onward);

  // Makes the history of a product's result lead through a junction of its rows.
  static void join(const std::shared_ptr<Junction>& junction, const Factors& factors,
                   const Tensor& result);

  // Says that gradients may reach the group by another way too. Its turn then comes after the
  // junction's, which must leave it what it saved.
  void share_group() { shares_group_ = true; }

  Tensors apply(Tensors& arrived) override;
  void release() override;

 private:
  Onward onward_;
  Edge group_;
  bool shares_group_ = false;
  // For each pair.
  SmallVector<bool, 4> is_transposed_;
};

}  // namespace tessera::compiler
