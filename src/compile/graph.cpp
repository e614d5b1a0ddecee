#include "src/compile/graph.h"

namespace tessera::compiler {

Graph::Graph(const Trace& trace, const Survey& survey) {
  for (const Tensor& tensor : trace.tensors) {
    const TensorImpl& impl = tensor.impl();
    add({.spec = impl.spec,
         .strides = impl.strides,
         .requires_grad = impl.promise.requires_grad || impl.edge.node,
         .is_view = impl.view != nullptr,
         .is_held = survey.is_held[values.size()] != 0});
  }
  std::vector<char> is_needed = survey.is_held;
  for (int index = static_cast<int>(trace.calls.size()) - 1; index >= 0; --index) {
    const Recorded& call = trace.calls[index];
    ValueIds results;
    for (int i = 0; i < call.result_count; ++i) results.push_back(call.first_result + i);
    if (std::none_of(results.begin(), results.end(), [&](int id) { return is_needed[id]; }))
      continue;
    ValueIds operands;
    for (const int operand : call.operands)
      is_needed[operands.emplace_back(survey.original[operand])] = 1;
    if (call.is_move()) {
      const Traffic traffic =
          estimate_redistribution(*values[operands[0]].spec, *values[results[0]].spec);
      operations.push_back(
          {.operands = operands, .results = results, .call = index, .traffic = traffic});
      continue;
    }
    for (const int id : results) values[id].is_view = call.op->implementation.view != nullptr;
    operations.push_back({.operands = std::move(operands),
                          .results = std::move(results),
                          .op = call.op,
                          .call = index,
                          .args = call.args,
                          .plan = call.plan,
                          .wanted = call.plan->chosen.inputs});
  }
  std::reverse(operations.begin(), operations.end());
  removed = static_cast<int>(trace.calls.size() - operations.size());
}

int Graph::add(Value value) {
  values.push_back(std::move(value));
  return static_cast<int>(values.size()) - 1;
}

Links::Links(const Graph& graph) : maker(graph.values.size(), -1), uses(graph.values.size()) {
  for (int index = 0; index < std::ssize(graph.operations); ++index) {
    const Operation& operation = graph.operations[index];
    for (const int result : operation.results) maker[result] = index;
    for (int operand = 0; operand < std::ssize(operation.operands); ++operand)
      uses[operation.operands[operand]].push_back({index, operand});
  }
}

}  // namespace tessera::compiler
