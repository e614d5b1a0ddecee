#pragma once

#include "src/verify/case.h"

namespace tessera::verify {

// Throws unless the gradients that the case expects agree with finite differences of its op.
void check_against_finite_differences(const Case& test);

}  // namespace tessera::verify
