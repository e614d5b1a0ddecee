#pragma once

#include <tessera/random.h>

#include "src/dispatch/tensor_impl.h"

// What the makers of gradient nodes know of `recompute` and of second derivatives.
namespace tessera {

using Remake = std::function<Tensor()>;

inline constexpr std::string_view kFreedByEarlierPass =
    "what it saved was freed by an earlier backward pass: give that one `.retain_graph = true`, or "
    "run the forward pass again";

// One run of a function that `recompute` runs twice.
class Rerun {
 public:
  // Takes the place of saving a tensor.
  virtual std::shared_ptr<const Remake> save(const TensorImpl& tensor) = 0;
  // Takes the place of `next_draw`.
  virtual Generator draw(Generator& generator) = 0;
  // Hears of the memory that each op reads.
  virtual void note_read(const TensorImpl& operand) = 0;
  // Whether this function, or one around it, has run before.
  virtual bool is_repeat() const = 0;

 protected:
  ~Rerun() = default;
};

// The innermost one that this thread is in, or null.
[[gnu::tls_model("initial-exec")]] extern constinit thread_local Rerun* this_thread_rerun;

// The node whose gradient this thread is recording for a higher derivative, or null.
[[gnu::tls_model("initial-exec")]] extern constinit thread_local const std::shared_ptr<Node>*
    this_thread_differentiated;

// Gives a variable another value while it lives.
template <class T>
class Replaced {
 public:
  Replaced(T& variable, std::type_identity_t<T> value)
      : variable_(variable), before_(std::exchange(variable, value)) {}
  ~Replaced() { variable_ = before_; }
  Replaced(const Replaced&) = delete;
  Replaced& operator=(const Replaced&) = delete;

 private:
  T& variable_;
  T before_;
};

// What a node keeps in place of a tensor's memory; null if it has to keep the memory.
std::shared_ptr<const Remake> remake_for(const TensorImpl& tensor);

// The state for one random op, past which `generator` moves on.
Generator next_draw(Generator& generator);

// The same memory, with this history.
Tensor with_history(const Tensor& values, Edge edge);

// Gives the floating `results` a history that leads to `sources` and throws if a gradient reaches
// it, so that a second derivative is never taken for zero. `what` says what lacks one.
void refuse_derivative(std::span<const Tensor> results, std::span<const Edge> sources,
                       std::string what);

}  // namespace tessera
