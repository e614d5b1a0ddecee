#include "src/ops/recorded_gradient.h"

#include <tessera/autograd.h>

#include "src/dispatch/history.h"

namespace tessera {

bool is_gradient_recorded() { return this_thread_differentiated != nullptr; }

void differentiate_formula(Backward& node, std::initializer_list<std::string_view> operands,
                           const std::function<Tensors(const Tensors&)>& formula) {
  Tensors values;
  std::vector<Tensor> variables;
  for (const std::string_view name : operands) {
    const Tensor saved = node.saved(name);
    values.push_back(saved.defined() ? with_history(saved, {}) : saved);
    if (!node.needs(name)) continue;
    // A step of its own, so that the inner pass ends here, also if two operands are one tensor.
    record_step(
        values.back(), {saved}, [](const Tensor& gradient) { return Tensors{gradient}; }, true);
    variables.push_back(values.back());
  }
  if (variables.empty()) return;
  const Tensors results = formula(values);
  std::vector<Tensor> outputs, seeds;
  for (int i = 0; i < std::ssize(results); ++i) {
    if (!node.grad(i).defined()) continue;
    outputs.push_back(results[i]);
    seeds.push_back(node.grad(i));
  }
  const std::vector<Tensor> gradients = grad(outputs, variables, seeds, {.create_graph = true});
  auto next = gradients.begin();
  for (const std::string_view name : operands) {
    if (node.needs(name)) node.set(name, *next++);
  }
}

}  // namespace tessera
