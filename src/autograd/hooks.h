#pragma once

#include "src/dispatch/tensor_impl.h"

namespace tessera {

// A base of nodes whose outputs are computed from each other.
struct ChainedOutputs {
  // The outputs whose gradients hooks have replaced in this turn. What flows to one of them inside
  // the node has been counted, and must not be added again.
  std::uint64_t replaced = 0;
};

// Lets the hooks on one output of a node see its whole gradient, and returns what they make of it.
Tensor run_hooks(Node& node, int output, Tensor gradient);

// The same for all that has arrived at a node that is not a parameter.
void run_hooks(Node& node, Tensors& arrived);

// Tells a parameter's hooks that its `grad()` has been added to.
void announce_accumulated(Node& parameter);

}  // namespace tessera
