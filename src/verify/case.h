#pragma once

#include <tessera/extend/op.h>

#include "src/verify/values.h"

namespace tessera::verify {

// Positions that have no value are null.
using SomeValues = std::vector<std::optional<Values>>;

// What a call gives.
struct Answer {
  std::vector<Values> outputs;
  SomeValues gradients;  // For each operand.
};

// One call, with what is known of its answer.
struct Case {
  const Op& op;
  Arguments arguments;
  std::vector<Values> inputs = {};
  bool must_be_refused = false;
  std::string check = {};  // `svd`, `qr` or empty.
  Tolerance tolerance = {};
  // Parts that the case leaves out are empty, and come from plain tensors on `reference_device`.
  Answer expected = {};
  Device reference_device = Device::cpu;
  // The operands that get a gradient, and for each output the gradient that it is given.
  std::vector<int> differentiated = {};
  SomeValues seeds = {};
};

}  // namespace tessera::verify
