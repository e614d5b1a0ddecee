#pragma once

#include <span>

#include "src/compile/trace.h"

// A trace without its tensors, as the passes see it.
namespace tessera::compiler {

// Where in the result of a `cat` one of its pieces is stored.
struct Home {
  int whole = -1;
  int dim = 0;
  std::int64_t start = 0;
};

struct Value {
  Spec spec;
  // As on one rank, or none for row-major.
  Dims strides = {};
  bool requires_grad = false;
  bool is_view = false;
  // The function can still see it, so it must be just what eager execution gives.
  bool is_held = false;
  Home home = {};
};

// A recorded op, or a move of its one operand to its result's layout.
struct Operation {
  bool is_move() const { return op == nullptr; }
  bool is_view() const { return !is_move() && op->implementation.view != nullptr; }
  // Whether an operand lends only its layout.
  bool is_like(int operand) const { return !is_move() && plan->is_like[operand]; }

  ValueIds operands;
  ValueIds results;
  const Op* op = nullptr;
  // Its place in the trace, which has this call's scalars. `args` has those of the first one. A
  // move that the function did not ask for has none.
  int call = -1;
  std::optional<Arguments> args = {};
  std::shared_ptr<const Plan> plan = {};
  // The layouts in which it works on its operands.
  std::vector<Spec> wanted = {};
  // What it exchanges itself.
  Traffic traffic = {};
  // For a product: the junction that makes the gradient of its rows, or -1.
  int junction = -1;
  // False for a move whose copy later ops find through views of its operand.
  bool can_wait = true;
};

// Values are numbered as in the trace, and passes may add more. Operations come after those whose
// results they read.
struct Graph {
  // Without the ops that are repeated, and those that no held tensor depends on.
  Graph(const Trace& trace, const Survey& survey);

  int add(Value value);

  std::vector<Value> values;
  std::vector<Operation> operations;
  // How many calls were left out.
  int removed = 0;
};

struct Use {
  int operation;
  int operand;
};

// Which operation makes each value, or -1, and which read it.
struct Links {
  explicit Links(const Graph& graph);

  std::vector<int> maker;
  std::vector<std::vector<Use>> uses;
};

}  // namespace tessera::compiler
