#pragma once

#include "src/cuda/device/arguments.h"

namespace tessera::cuda {

struct FaultArgs {
  FaultRecord* own;
  FaultRecord* enclosed[kWarpThreads];  // One for each thread, or null.
};

}  // namespace tessera::cuda
