#pragma once

#include "src/cuda/device/arguments.h"

namespace tessera::cuda {

struct ScreenArgs {
  void* values;
  std::int64_t count;
  FaultRecord* fault;
};

struct SolveArgs {
  void* sides;
  const void* upper;
  std::int64_t size, columns;
};

}  // namespace tessera::cuda
