#pragma once

#include <unordered_map>

#include "src/compile/trace.h"

namespace tessera::compiler {

// Dispatch leaves a resolved copy with a pending tensor, and later ops are planned with that. This
// foresees the copies that recorded ops would leave, step for step as `src/dispatch/movement` makes
// them, as tensors without values.
class Resolutions {
 public:
  explicit Resolutions(const Trace& trace) : trace_(trace) {}

  // Undefined if a pending tensor has none.
  Tensor copy_of(const Tensor& tensor);
  // Resolves the base of a pending view if that is no larger, and returns whether it did.
  bool resolve_base(const Tensor& view);
  // A tensor keeps its first copy.
  void add(const Tensor& tensor, const Spec& copy) { copies_.emplace(&tensor.impl(), like(copy)); }
  void clear() { copies_.clear(); }

 private:
  // The recorded call that makes a tensor as an alias of a pending one, or null.
  const Recorded* view_that_makes(const Tensor& tensor) const;

  const Trace& trace_;
  std::unordered_map<const TensorImpl*, Tensor> copies_;
};

}  // namespace tessera::compiler
