#pragma once

#include <tessera/tensor.h>

namespace tessera {

// Finishes a move that the user asked for: `result` gets its history, and a negative value that
// has become a norm leaves a fault.
Tensor finish_move(Tensor result, const Tensor& input);

}  // namespace tessera
