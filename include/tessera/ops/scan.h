#pragma once

#include <tessera/arguments.h>

namespace tessera {

struct CumsumOptions {
  /// Converts the input to this first.
  std::optional<DType> dtype = {};
  Out out = {};
};

/// The running sums along `dim`. Integers and bools give i64. A sharded `dim` stays so: ranks
/// exchange only the totals of their parts, in one collective.
Tensor cumsum(TensorArg input, std::int64_t dim, const CumsumOptions& options = {});

}  // namespace tessera
