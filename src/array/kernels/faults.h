#pragma once

#include <tessera/extend/array.h>

#include <span>

#include "src/array/kernel.h"

// A `Fault` travels at the front of a rank's messages. These run in order with the other kernels,
// so on a GPU they pass on faults that its host cannot have seen yet.
namespace tessera::kernels {

// At least one. Each is contiguous and starts with room for a `Fault`.
struct Bundles {
  std::span<const Array> arrays;

  Device device() const { return arrays[0].device(); }
};

// Writes this rank's fault, or that it has none, into each.
inline constinit Kernel<const Bundles&> enclose_fault{"enclose_fault"};

// Makes a fault that any of them holds this rank's own, unless it has one.
inline constinit Kernel<const Bundles&> adopt_faults{"adopt_faults"};

}  // namespace tessera::kernels
