#pragma once

#include <tessera/extend/op.h>

#include "src/array/kernels/epilogue.h"

namespace tessera {

// The kernel of an op whose one result can be worked on as it is made. It reads nothing of the call
// but its arrays.
struct KernelWithEpilogue {
  void operator()(const Arguments& args, LocalCall& call) const { run(args, call, nullptr); }

  // Null for an op with any other kernel.
  static const KernelWithEpilogue* of(const Op& op) {
    return op.implementation.kernel.target<KernelWithEpilogue>();
  }

  void (*run)(const Arguments& args, LocalCall& call, kernels::Epilogue* epilogue);
};

}  // namespace tessera
