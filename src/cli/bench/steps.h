#pragma once

#include <functional>

#include "src/cli/invocation.h"

namespace tessera::cli {

// One iteration of a workload, which ends with finished results.
using Step = std::function<void()>;

// Makes the workload's inputs, and the step that uses them.
Step make_step(const Json& workload, const Mesh& mesh);

// Computes a workload's results from inputs that it holds.
using Forward = std::function<Tensors()>;

// The call as a program would write it, through the public headers. Ops that are rarely timed go
// through the registry, which costs the same but for a copy of the arguments.
Forward typed_call(const Invocation& call, const std::vector<Tensor>& operands);

}  // namespace tessera::cli
