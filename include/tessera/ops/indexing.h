#pragma once

#include <tessera/arguments.h>

/// Lookups by tensors of i64 or i32 indices. A table that is sharded along the indexed dimension
/// stays where it is: each rank answers for the indices that it owns, and the result is a pending
/// sum. An index outside `[0, size)` is an error, which the next read throws.
namespace tessera {

struct EmbeddingOptions {
  /// This row of `weight` gets no gradient. A negative one counts from the back.
  std::optional<std::int64_t> padding_idx = {};
  Out out = {};
};

/// For each index in `input`, that row of the matrix `weight`, along a new last dimension.
Tensor embedding(TensorArg input, const Tensor& weight, const EmbeddingOptions& options = {});

/// The slices of `input` along `dim` that the vector `index` lists.
Tensor index_select(TensorArg input, std::int64_t dim, const Tensor& index,
                    const OutOptions& options = {});

/// For `dim` 0, `result[i][j] = input[index[i][j]][j]`, and likewise for others. `index` has the
/// rank of `input`, and is no larger in any other dimension.
Tensor gather(TensorArg input, std::int64_t dim, const Tensor& index,
              const OutOptions& options = {});

/// A copy of `input` to which, for `dim` 0, `result[index[i][j]][j] += src[i][j]` is applied, and
/// likewise for others. `index` is as for `gather`, and no larger than `src`.
Tensor scatter_add(TensorArg input, std::int64_t dim, const Tensor& index, const Tensor& src,
                   const OutOptions& options = {});

/// The same, written to `input`.
inline Tensor scatter_add_(TensorArg input, std::int64_t dim, const Tensor& index,
                           const Tensor& src) {
  return scatter_add(input, dim, index, src, {.out = input.tensor});
}

}  // namespace tessera
