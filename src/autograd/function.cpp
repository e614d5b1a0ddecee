#include <tessera/autograd.h>
#include <tessera/function.h>

#include "src/dispatch/broadcast.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/history.h"
#include "src/dispatch/views.h"

namespace tessera {

struct detail::SavedState {
  SavedTensor values;
  Spec spec;
  std::weak_ptr<TensorImpl> original;
  // What it is to the function: an input, a result or neither. A result's own history would keep
  // its node alive for ever.
  int input = -1;
  int result = -1;
};

namespace {

using SavedStates = std::vector<std::shared_ptr<detail::SavedState>>;

// What the innermost `forward` of this thread has saved.
constinit thread_local SavedStates* saved_so_far = nullptr;

class FunctionNode final : public Node {
 public:
  explicit FunctionNode(detail::FunctionCall& call) : backward_(std::move(call.backward)) {
    caller = {call.name, call.site};
    has_second_derivative = call.is_twice_differentiable;
    for (const Tensor& input : call.inputs) {
      next.push_back(input.defined() ? up_to_date(input).edge : Edge());
      inputs_.push_back(input.defined() ? spec_of(input) : nullptr);
    }
  }

  Tensors apply(Tensors& gradients) override {
    require(backward_ != nullptr, "{}", kFreedByEarlierPass);
    std::vector<Tensor> arrived(gradients.begin(), gradients.end());
    SmallVector<std::uint64_t, 4> versions;
    for (std::size_t i = 0; i < arrived.size(); ++i) {
      if (!arrived[i].defined() && outputs[i]) arrived[i] = zero_gradient(*outputs[i]);
      versions.push_back(arrived[i].defined() ? version_of(arrived[i]) : 0);
    }
    const std::vector<Tensor> given = backward_(arrived);
    for (std::size_t i = 0; i < arrived.size(); ++i) {
      require(!arrived[i].defined() || version_of(arrived[i]) == versions[i],
              "`backward` wrote to its argument, which other tensors may share: make a new one");
    }
    Tensors leaving(next.size());
    for (std::size_t i = 0; i < next.size(); ++i) {
      if (next[i].node && given[i].defined()) leaving[i] = checked(unwrapped(given[i]), i);
    }
    return leaving;
  }

  void release() override { backward_ = nullptr; }

 private:
  Tensor checked(Tensor gradient, std::size_t input) const {
    const TensorSpec& spec = *inputs_[input];
    require(is_floating(gradient.dtype()) && gradient.device() == spec.device,
            "`backward` gave {} on {} for tensor argument {}, which is {} on {}",
            *spec_of(gradient), gradient.device(), input, spec, spec.device);
    return sum_to(std::move(gradient), spec.shape);
  }

  std::function<std::vector<Tensor>(const std::vector<Tensor>&)> backward_;
  std::vector<Spec> inputs_;
};

int position_among(const std::vector<Tensor>& tensors, const TensorImpl* wanted) {
  const auto found = std::find_if(tensors.begin(), tensors.end(), [&](const Tensor& tensor) {
    return tensor.defined() && &tensor.impl() == wanted;
  });
  return found == tensors.end() ? -1 : static_cast<int>(found - tensors.begin());
}

std::vector<Tensor> run_forward(const detail::FunctionCall& call, SavedStates& saved) {
  std::vector<std::uint64_t> versions;
  for (const Tensor& input : call.inputs)
    versions.push_back(input.defined() ? version_of(input) : 0);
  const NoGrad no_grad;
  const Replaced collecting(saved_so_far, &saved);
  std::vector<Tensor> results = call.forward();
  for (std::size_t i = 0; i < call.inputs.size(); ++i) {
    const Tensor& input = call.inputs[i];
    require(!input.defined() || !input.requires_grad() || version_of(input) == versions[i],
            "`forward` wrote to tensor argument {}, which requires gradients: write to a clone()",
            i);
  }
  return results;
}

// A write to a result must not reach an input behind the back of its history.
Tensor apart_from(const std::vector<Tensor>& inputs, const Tensor& result) {
  const NoGrad no_grad;
  const bool is_shared = std::any_of(inputs.begin(), inputs.end(), [&](const Tensor& input) {
    return input.defined() && shares_memory(input, result);
  });
  return is_shared ? result.clone() : result;
}

}  // namespace

Saved::Saved(const Tensor& tensor) {
  if (!tensor.defined()) return;
  const TensorImpl& impl = up_to_date(tensor);
  state_ = std::make_shared<detail::SavedState>(
      detail::SavedState{{impl, impl}, impl.spec, tensor.weak_handle()});
  if (saved_so_far != nullptr) saved_so_far->push_back(state_);
}

Tensor Saved::get() const {
  if (!state_) return {};
  require(!state_->values.was_changed(),
          "{} was changed in place after it was saved for the backward pass: write to a clone() "
          "instead",
          *state_->spec);
  Tensor values = state_->values.values();
  if (this_thread_differentiated == nullptr || !is_floating(values.dtype())) return values;
  const std::shared_ptr<Node>& node = *this_thread_differentiated;
  if (state_->input >= 0) return with_history(values, node->next[state_->input]);
  if (state_->result >= 0) return with_history(values, {node, state_->result});
  values = with_history(values, {});
  refuse_derivative({&values, 1}, node->next,
                    "it saved a tensor that is neither an input nor a result");
  return values;
}

std::vector<Tensor> detail::apply_function(FunctionCall call) {
  return on_behalf_of({call.name, call.site}, [&] {
    const bool is_recorded =
        is_grad_enabled() &&
        std::any_of(call.inputs.begin(), call.inputs.end(),
                    [](const Tensor& input) { return input.defined() && input.requires_grad(); });
    SavedStates saved;
    std::vector<Tensor> results = run_forward(call, saved);
    if (!is_recorded) return results;
    run_recorded("a function with a gradient of its own ended");
    for (const std::shared_ptr<SavedState>& state : saved) {
      const TensorImpl* original = state->original.lock().get();
      state->input = position_among(call.inputs, original);
      state->result = position_among(results, original);
    }
    const auto node = std::make_shared<FunctionNode>(call);
    for (Tensor& result : results) {
      const int output = static_cast<int>(node->outputs.size());
      node->outputs.push_back(result.defined() ? spec_of(result) : nullptr);
      if (!result.defined() || !is_floating(result.dtype())) continue;
      result = with_history(apart_from(call.inputs, result), {node, output});
      node->outputs.back() = spec_of(result);
    }
    return results;
  });
}

}  // namespace tessera
