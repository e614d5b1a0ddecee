#include <tessera/extend/backward.h>

#include "src/dispatch/broadcast.h"
#include "src/dispatch/history.h"
#include "src/dispatch/plan.h"
#include "src/dispatch/tensor_impl.h"
#include "src/dispatch/views.h"

namespace tessera {

Tensor sum_to(Tensor gradient, const Shape& shape) {
  if (gradient.shape() == shape) return gradient;
  const int added = gradient.dim() - shape.rank();
  require(added >= 0 && broadcast_shapes(gradient.shape(), shape) == gradient.shape(),
          "a gradient of shape {} does not belong to a tensor of shape {}", gradient.shape(),
          shape);
  Dims dims;
  for (int dim = 0; dim < gradient.dim(); ++dim) {
    if (dim < added || shape[dim - added] != gradient.size(dim)) dims.push_back(dim);
  }
  const bool keeps_dims = dims.rank() > added;
  gradient = find_op("sum")(gradient, dims, keeps_dims, std::nullopt);
  return gradient.shape() == shape ? gradient : find_op("reshape")(gradient, shape);
}

Tensor zero_gradient(const TensorSpec& spec) {
  return find_op("copy")(like(with_layout(spec, spec.layout.resolved())), 0);
}

Backward::Backward(const Call& call, std::shared_ptr<const Plan> plan)
    : op_(call.op), args_(call.args), plan_(std::move(plan)) {
  for (std::size_t i = 0; i < call.operands.size(); ++i) {
    next.push_back(plan_->is_like[i] ? Edge{} : call.operands[i].impl().edge);
  }
  outputs.append(plan_->chosen.outputs.begin(), plan_->chosen.outputs.end());
  takes_pending = op_.implementation.gradient_passes_pending;
}

void Backward::record(const Call& call, std::span<TensorImpl* const> inputs,
                      std::shared_ptr<const Plan> plan, const Tensors& results) {
  const int visible = static_cast<int>(results.size()) - call.args.schema().saved_count;
  if (std::none_of(results.begin(), results.begin() + visible,
                   [](const Tensor& result) { return is_floating(result.dtype()); })) {
    return;
  }
  // In one block with its counts, it would be too large for glibc's per-thread cache.
  const std::shared_ptr node = std::make_unique<Backward>(call, std::move(plan));
  const Implementation& op = call.op.implementation;
  const int operand_count = static_cast<int>(inputs.size());
  for (const std::string_view name : op.saves) {
    const int position = node->position_of(name);
    if (position >= operand_count) {
      const TensorImpl& result = results[position - operand_count].impl();
      node->save(position, result, result);
    } else if (position >= 0) {
      for (int i = position; i < position + call.args.operands(name).count; ++i) {
        node->save(i, call.operands[i].impl(), *inputs[i]);
      }
    }
  }
  for (int i = 0; op.saves_operand && i < operand_count; ++i) {
    if (op.saves_operand(*node, i)) node->save(i, call.operands[i].impl(), *inputs[i]);
  }
  for (int i = 0; i < visible; ++i) {
    if (is_floating(results[i].dtype())) results[i].impl().edge = {node, i};
  }
}

void Backward::save(int position, const TensorImpl& given, const TensorImpl& used) {
  if (position >= std::ssize(saved_)) saved_.resize(position + 1);
  saved_[position] = {given, used};
}

void Backward::rescue_from(const Storage& storage) {
  for (SavedTensor& entry : saved_) entry.rescue_from(storage);
}

const Spec& Backward::spec(int operand) const { return plan_->given[operand]; }

int Backward::position_of(std::string_view name) const {
  if (const int operand = args_.operand(name); operand >= 0) return operand;
  const std::vector<Return>& returns = args_.schema().returns;
  for (std::size_t i = 0; i < returns.size(); ++i) {
    if (returns[i].name == name) return static_cast<int>(next.size() + i);
  }
  return -1;
}

Tensor Backward::saved(std::string_view name) const {
  const int position = position_of(name);
  return position < 0 ? Tensor() : saved(position);
}

Tensor Backward::saved(int operand) const {
  require(!is_released_, "{}", kFreedByEarlierPass);
  require(operand < std::ssize(saved_) && saved_[operand].defined(),
          "it reads a tensor that the op does not save");
  const SavedTensor& entry = saved_[operand];
  if (entry.was_changed()) {
    const int result = operand - static_cast<int>(next.size());
    fail(
        "its '{}', {}, was changed in place after it was saved for the backward pass: write to a "
        "clone() instead",
        result < 0 ? args_.parameter_of(operand).name : args_.schema().returns[result].name,
        result < 0 ? *spec(operand) : *outputs[result]);
  }
  return this_thread_differentiated != nullptr ? with_its_history(operand, entry.values())
                                               : entry.values();
}

Tensor Backward::with_its_history(int position, const Tensor& values) const {
  const int result = position - static_cast<int>(next.size());
  if (result < 0) return with_history(values, next[position]);
  if (!is_floating(values.dtype())) return values;
  if (result < std::ssize(outputs) - args_.schema().saved_count)
    return with_history(values, {*this_thread_differentiated, result});
  Tensor hidden = with_history(values, {});
  refuse_derivative({&hidden, 1}, next, "its gradient is a fused kernel");
  return hidden;
}

Tensor Backward::grad_or_zeros(int output) const {
  return grad(output).defined() ? grad(output) : zero_gradient(*outputs[output]);
}

void Backward::set(int operand, Tensor gradient) {
  if (!needs(operand) || !gradient.defined()) return;
  (*leaving_)[operand] = sum_to(unwrapped(std::move(gradient)), spec(operand)->shape);
}

Tensors Backward::apply(Tensors& gradients) {
  Tensors leaving(next.size());
  arrived_ = &gradients;
  leaving_ = &leaving;
  op_.implementation.gradient(args_, *this);
  return leaving;
}

void Backward::release() {
  is_released_ = true;
  saved_.clear();
}

}  // namespace tessera
