#pragma once

#include <tessera/placement.h>

#include <memory>
#include <vector>

#include "src/array/kernels/elementwise.h"

namespace tessera::comm {

// Combines the parts of a pending reduction, in their order and in the accumulator's precision,
// straight from where they lie. Up to eight take one pass; more carry a state from pass to pass.
class Combiner {
 public:
  Combiner(const Placement& pending, DType part, DType result, int parts);

  void operator()(const Array& out, ArrayList parts) const;

 private:
  DType state_dtype_;
  int state_size_;
  std::shared_ptr<const expr::Program> first_, middle_, last_;
};

// What leaves a part unchanged when the two combine. An average has no such value.
Scalar identity_of_pending(const Placement& pending, DType dtype);

}  // namespace tessera::comm
