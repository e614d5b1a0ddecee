#pragma once

#include <tessera/arguments.h>

/// Reductions over some dimensions or all. Over a sharded dimension they send nothing: the result
/// stays pending until an op needs its value.
namespace tessera {

struct SumOptions {
  ByName by_name = {};
  /// Keeps the reduced dimensions, with size 1.
  bool keepdim = false;
  /// Converts the input to this first.
  std::optional<DType> dtype = {};
  Out out = {};
};

/// The sum. Integers and bools give i64.
Tensor sum(TensorArg input, const DimsArg& dim, const SumOptions& options = {});
Tensor sum(TensorArg input, const SumOptions& options = {});

/// The mean of a floating tensor.
Tensor mean(TensorArg input, const DimsArg& dim, const SumOptions& options = {});
Tensor mean(TensorArg input, const SumOptions& options = {});

}  // namespace tessera
