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

/// The product, over one dimension or all. Integers and bools give i64.
Tensor prod(TensorArg input, std::int64_t dim, const SumOptions& options = {});
Tensor prod(TensorArg input, const SumOptions& options = {});

struct ReduceOptions {
  ByName by_name = {};
  /// Keeps the reduced dimensions, with size 1.
  bool keepdim = false;
  Out out = {};
};

/// The greatest value, or NaN if there is one. Elements that tie share the gradient evenly.
/// Throws if there is nothing to choose from.
Tensor amax(TensorArg input, const DimsArg& dim, const ReduceOptions& options = {});
Tensor amax(TensorArg input, const ReduceOptions& options = {});

/// The same for the least value.
Tensor amin(TensorArg input, const DimsArg& dim, const ReduceOptions& options = {});
Tensor amin(TensorArg input, const ReduceOptions& options = {});

/// `amax` and `amin` of all elements. See `max_dim` and `min_dim` for values with their indices.
Tensor max(TensorArg input, const OutOptions& options = {});
Tensor min(TensorArg input, const OutOptions& options = {});

/// Whether no element is zero, as a bool.
Tensor all(TensorArg input, const DimsArg& dim, const ReduceOptions& options = {});
Tensor all(TensorArg input, const ReduceOptions& options = {});

/// Whether some element is not zero, as a bool.
Tensor any(TensorArg input, const DimsArg& dim, const ReduceOptions& options = {});
Tensor any(TensorArg input, const ReduceOptions& options = {});

}  // namespace tessera
