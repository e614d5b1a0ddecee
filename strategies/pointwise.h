#pragma once

#include <tessera/extend/rule.h>

namespace tessera {

// The dtype that the tensors and the `Operand` numbers of a call promote to. As in PyTorch, tensors
// with dimensions outrank 0-d ones, which outrank numbers, and a lower rank counts only if it is of
// a higher kind.
DType common_dtype(const Arguments& args, const std::vector<Spec>& inputs);

}  // namespace tessera
