#pragma once

#include "src/compile/fusion.h"

namespace tessera::compiler {

// Gives the results of a group their history: one node, which recomputes from the group's inputs.
void record_history(std::shared_ptr<const Fusion> fusion, std::span<const Tensor> inputs,
                    std::span<const Scalar> scalars, const Tensors& results);

}  // namespace tessera::compiler
