#pragma once

#include <vector>

#include "src/array/ordering.h"
#include "src/dispatch/plan.h"
#include "src/dispatch/tensor_impl.h"

namespace tessera::compiler {

// Tensors, by their place in a trace or a graph.
using ValueIds = SmallVector<int, 4>;

// An op that was called and has not run.
struct Recorded {
  bool is_move() const { return plan == nullptr; }

  const Op* op;
  Arguments args;
  // What it would have run eagerly. Null for a `redistribute`.
  std::shared_ptr<const Plan> plan;
  ValueIds operands;
  int first_result;
  int result_count;
  Caller caller;
  bool is_grad_enabled;
  // It was called by a strict function inside the one that records.
  bool is_strict;
  // The streams that it was called on; null for the default ones.
  std::shared_ptr<const Queues> queues =
      this_thread_queues != nullptr ? this_thread_queues->shared_from_this() : nullptr;
};

// What one call of a compiled function has recorded since ops last ran.
struct Trace {
  std::vector<Recorded> calls;
  // The inputs, and the tensors that the calls promised.
  std::vector<Tensor> tensors;
};

// What a trace leaves for others to see, and what it does twice.
struct Survey {
  explicit Survey(const Trace& trace);

  // For each tensor: whether the function still has a handle to it, or to a view of it.
  std::vector<char> is_held;
  // For each tensor: an earlier one that can stand for it, or itself.
  std::vector<int> original;
  // Equal for two traces only if one schedule serves both, for as long as their plans live. The
  // values of ordinary scalars are not in it.
  std::vector<std::uint64_t> key;
};

}  // namespace tessera::compiler
