#pragma once

#include <tessera/tensor.h>

#include <string>
#include <utility>
#include <vector>

namespace tessera {

/// Tensors under names, in order: what models and optimizers hand to files.
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

}  // namespace tessera
