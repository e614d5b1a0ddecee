#pragma once

#include <tessera/extend/node.h>
#include <tessera/extend/op.h>

namespace tessera {

struct Plan;

/// The node of an op, and what its gradient function sees. All tensors are global.
class Backward final : public Node {
 public:
  /// Saves what the gradient will read, and gives the floating results their history.
  static void record(const Call& call, std::span<TensorImpl* const> inputs,
                     std::shared_ptr<const Plan> plan, const Tensors& results);

  Backward(const Call& call, std::shared_ptr<const Plan> plan);

  /// The gradient of a result. Of several, some may be undefined, which stands for zeros.
  const Tensor& grad(int output = 0) const { return (*arrived_)[output]; }
  /// The same, with zeros in place of an undefined one.
  Tensor grad_or_zeros(int output) const;

  /// An argument or a result that the op `saves`; undefined for null. Throws if it has been written
  /// to since. Under `create_graph` it has its history.
  Tensor saved(std::string_view name) const;
  Tensor saved(int operand) const;
  /// The shape, dtype and layout of any tensor argument; `like(spec)` passes them to another op.
  const Spec& spec(std::string_view name) const { return spec(args_.operand(name)); }
  const Spec& spec(int operand) const;
  const Spec& output_spec(int output = 0) const { return outputs[output]; }

  /// Whether an argument wants a gradient. False for null.
  bool needs(std::string_view name) const { return needs(args_.operand(name)); }
  bool needs(int operand) const { return operand >= 0 && next[operand].node != nullptr; }
  /// Hands one over, in any layout and floating dtype. If it has the shape that the argument was
  /// broadcast to, it is summed back. It is dropped if the argument wants none.
  void set(std::string_view name, Tensor gradient) {
    set(args_.operand(name), std::move(gradient));
  }
  void set(int operand, Tensor gradient);

  /// The forward call's arguments and plan.
  const Arguments& arguments() const { return args_; }
  const Plan& plan() const { return *plan_; }

  /// Copies what it saved from `storage`, which the op's own result is about to overwrite.
  void rescue_from(const Storage& storage);

  Tensors apply(Tensors& gradients) override;
  void release() override;

 private:
  void save(int position, const TensorImpl& given, const TensorImpl& used);
  int position_of(std::string_view name) const;
  Tensor with_its_history(int position, const Tensor& values) const;

  const Op& op_;
  Arguments args_;
  std::shared_ptr<const Plan> plan_;
  /// Operands, then results.
  SmallVector<SavedTensor, 6> saved_;
  bool is_released_ = false;
  Tensors* arrived_ = nullptr;
  Tensors* leaving_ = nullptr;
};

}  // namespace tessera
