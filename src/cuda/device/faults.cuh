#pragma once

#include "src/cuda/device/elements.cuh"
#include "src/cuda/device/faults.h"

namespace tessera::cuda {

inline void enclose_fault(const FaultArgs& args) {
  if (FaultRecord* enclosed = args.enclosed[threadIdx.x]) *enclosed = *args.own;
}

// One thread takes them all, since faults of several kinds must not be mixed.
inline void adopt_faults(const FaultArgs& args) {
  if (threadIdx.x != 0) return;
  for (const FaultRecord* fault : args.enclosed) {
    if (fault && fault->kind != 0) report(args.own, fault->kind, fault->value, fault->bound);
  }
}

}  // namespace tessera::cuda
