#pragma once

#include <tessera/extend/op.h>

namespace tessera::compiler {

// The result of a valid call, from ops that can join groups; undefined if there is no such way.
Tensor in_pointwise_ops(const Call& call);

}  // namespace tessera::compiler
