#pragma once

#include <tessera/error.h>
#include <tessera/extend/op.h>

#include "src/dispatch/mode_stack.h"
#include "src/dispatch/tensor_impl.h"

// Hands calls to modes and wrappers, and holds their answers to the op's schema.
namespace tessera {

inline bool is_intercepted(const Call& call) {
  bool found = this_thread_modes.depth > 0;
  for (const Tensor& operand : call.operands) {
    require(operand.defined(),
            "a mode or a wrapper left an operand undefined: to drop an argument, make a new call");
    found |= operand.impl().wrapper != nullptr;
  }
  for (const Tensor& target : call.out) found |= target.impl().wrapper != nullptr;
  return found;
}

Tensors intercept(Call& call);

}  // namespace tessera
