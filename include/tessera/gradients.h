#pragma once

#include <tessera/autograd.h>

#include <functional>
#include <string>

/// Control over what the backward pass keeps, when it reduces, and who hears of it.
namespace tessera {

/// `function(input)`, keeping only `input` for the backward pass, which calls `function` again for
/// the rest. That call has the same random numbers, modes and `Scope`, and must take the same
/// course; what `function` captures must live, unchanged, until then. Gradients are exactly those
/// of a plain call, and reach captured tensors too.
Tensor recompute(std::function<Tensor(const Tensor&)> function, const Tensor& input,
                 CallSite site = CallSite::here());

/// The same for several inputs and results.
std::vector<Tensor> recompute(
    std::function<std::vector<Tensor>(const std::vector<Tensor>&)> function,
    const std::vector<Tensor>& inputs, CallSite site = CallSite::here());

/// While it lives, this thread's backward passes keep the parameters' gradients as local sums, each
/// of its parameter's whole size where that is sharded over the batch's axis. The first pass
/// outside it, or a read of `grad()`, reduces them all once. `AccumulateGradients(false)` is such
/// an outside.
class AccumulateGradients {
 public:
  explicit AccumulateGradients(bool enabled = true);
  ~AccumulateGradients();
  AccumulateGradients(const AccumulateGradients&) = delete;
  AccumulateGradients& operator=(const AccumulateGradients&) = delete;

 private:
  bool was_enabled_;
};

/// What errors call a parameter.
void name_parameter(const Tensor& parameter, std::string name);

/// Takes a hook off again. Dropping the handle leaves the hook in place.
class HookHandle {
 public:
  HookHandle() = default;
  explicit HookHandle(std::function<void()> remove) : remove_(std::move(remove)) {}

  /// It may be called from the hook itself, more than once, and after the tensor has died.
  void remove() const {
    if (remove_) remove_();
  }

 private:
  std::function<void()> remove_;
};

/// Calls `hook` with the whole gradient of `tensor` in each backward pass that reaches it, in the
/// tensor's layout with nothing pending. It must not write to it, but may return another of the
/// same shape to take its place; `{}` keeps it. A parameter's hook runs before `grad()` is added
/// to.
HookHandle register_hook(const Tensor& tensor, std::function<Tensor(const Tensor& gradient)> hook);

/// Calls `hook` each time that a parameter's `grad()` has been added to. No step of that backward
/// pass reads the parameter any more through its history, so the hook may update it.
HookHandle register_post_accumulate_grad_hook(const Tensor& parameter,
                                              std::function<void(const Tensor& parameter)> hook);

}  // namespace tessera
