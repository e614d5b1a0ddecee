#pragma once

#include <tessera/tensor.h>

#include <vector>

namespace tessera {

/// Whether this thread records ops for `backward`.
bool is_grad_enabled();

/// Switches recording on or off for this thread while it lives.
class GradMode {
 public:
  explicit GradMode(bool enabled);
  ~GradMode();
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;

 private:
  bool was_enabled_;
};

/// Records nothing on this thread while it lives: `const ts::NoGrad no_grad;`.
class NoGrad : GradMode {
 public:
  NoGrad() : GradMode(false) {}
};

/// `Tensor::backward` for several outputs at once. `seeds` is empty or has one for each output.
void backward(const std::vector<Tensor>& outputs, const std::vector<Tensor>& seeds = {},
              const BackwardOptions& options = {}, CallSite site = CallSite::here());

/// The gradients of `outputs` with respect to `inputs`, each in its input's layout, leaving every
/// `grad()` as it is. An input that no output depends on gets an undefined tensor.
std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const std::vector<Tensor>& seeds = {}, const BackwardOptions& options = {},
                         CallSite site = CallSite::here());

}  // namespace tessera
