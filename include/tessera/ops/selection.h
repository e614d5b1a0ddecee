#pragma once

#include <tessera/arguments.h>

/// The greatest and least elements, with their global indices. Ties go to the lowest index. Along
/// a sharded dimension, ranks exchange only their best candidates, in one collective.
namespace tessera {

/// `const auto [values, indices] = topk(x, 5);`
struct ValuesAndIndices {
  Tensor values;
  /// i64 positions along the dimension.
  Tensor indices;
};

struct TopkOptions {
  ByName by_name = {};
  /// False for the least elements.
  bool largest = true;
  Out out = {};
};

/// The `k` greatest elements along `dim`, the last by default, from the greatest down. NaN is
/// greater than any number.
ValuesAndIndices topk(TensorArg input, std::int64_t k, std::int64_t dim,
                      const TopkOptions& options = {});
inline ValuesAndIndices topk(TensorArg input, std::int64_t k, const TopkOptions& options = {}) {
  return topk(input, k, -1, options);
}

struct SortOptions {
  ByName by_name = {};
  bool descending = false;
  Out out = {};
};

/// A stable sort along `dim`, the last by default. NaN is greater than any number. Rows must be
/// whole, so a sharded `dim` is first exchanged for another dimension, or gathered.
ValuesAndIndices sort(TensorArg input, std::int64_t dim, const SortOptions& options = {});
inline ValuesAndIndices sort(TensorArg input, const SortOptions& options = {}) {
  return sort(input, -1, options);
}

struct ExtremeOptions {
  ByName by_name = {};
  /// Keeps the reduced dimensions, with size 1.
  bool keepdim = false;
  Out out = {};
};

/// The greatest element along `dim`, or the first NaN.
ValuesAndIndices max_dim(TensorArg input, std::int64_t dim, const ExtremeOptions& options = {});

/// The least element along `dim`, or the first NaN.
ValuesAndIndices min_dim(TensorArg input, std::int64_t dim, const ExtremeOptions& options = {});

/// The indices of `max_dim`. Without `dim`, the row-major position in the whole tensor.
Tensor argmax(TensorArg input, std::int64_t dim, const ExtremeOptions& options = {});
Tensor argmax(TensorArg input, const ExtremeOptions& options = {});

/// The indices of `min_dim`. Without `dim`, the row-major position in the whole tensor.
Tensor argmin(TensorArg input, std::int64_t dim, const ExtremeOptions& options = {});
Tensor argmin(TensorArg input, const ExtremeOptions& options = {});

}  // namespace tessera
