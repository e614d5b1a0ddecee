#pragma once

#include "tests/support/tensors.h"

namespace tessera::test {

using TensorList = std::vector<Tensor>;

// Checks that `function` gives the same results on plain `inputs` as under arbitrary layouts, and
// its first result the same gradients. Floating inputs may become pending sums, so they must be
// finite.
void check_layout_is_invisible(Arbitrary& any, const TensorList& inputs,
                               const std::function<TensorList(const TensorList&)>& function,
                               double tolerance = 0);

// The most bytes that tensors on this rank take while `work` runs, beyond those before it.
std::int64_t extra_memory_of(const std::function<void()>& work);

}  // namespace tessera::test
