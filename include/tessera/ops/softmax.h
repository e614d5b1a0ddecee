#pragma once

#include <tessera/arguments.h>

/// Softmax and its kin. Along a sharded dimension the ranks exchange two numbers for each row.
namespace tessera {

struct SoftmaxOptions {
  /// Converts the input to this first.
  std::optional<DType> dtype = {};
  Out out = {};
};

/// `exp(input)`, scaled to add up to 1 along `dim`. A row of nothing but `-inf` gives NaN.
Tensor softmax(TensorArg input, std::int64_t dim, const SoftmaxOptions& options = {});

/// The logarithm of `softmax`, which stays accurate where that underflows.
Tensor log_softmax(TensorArg input, std::int64_t dim, const SoftmaxOptions& options = {});

struct LogsumexpOptions {
  ByName by_name = {};
  /// Keeps the reduced dimensions, with size 1.
  bool keepdim = false;
  Out out = {};
};

/// `log(sum(exp(input), dim))`, without overflow. Integers and bools give f32.
Tensor logsumexp(TensorArg input, const DimsArg& dim, const LogsumexpOptions& options = {});

}  // namespace tessera
