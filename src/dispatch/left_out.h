#pragma once

#include <tessera/extend/op.h>

namespace tessera {

// The implementation of every op that a selective build leaves out.
[[noreturn]] Tensors refuse_left_out(const Call& call);

}  // namespace tessera
