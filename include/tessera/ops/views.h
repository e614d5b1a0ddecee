#pragma once

#include <tessera/arguments.h>

/// Views share their input's memory and send nothing wherever each rank's part stays a box. Any
/// other view is a copy: it follows later writes to its input, and refuses writes of its own.
namespace tessera {

/// The same elements in another shape, one size of which may be -1. Where the input's strides
/// allow no view on one rank either, the result is a snapshot that refuses writes.
Tensor reshape(TensorArg input, const Shape& shape);

/// Dimensions `start_dim` to `end_dim` as one.
Tensor flatten(TensorArg input, std::int64_t start_dim = 0, std::int64_t end_dim = -1);

/// Without those of the given dimensions that have size 1.
Tensor squeeze(TensorArg input, const DimsArg& dim = std::nullopt);

/// With a new dimension of size 1 at `dim`.
Tensor unsqueeze(TensorArg input, std::int64_t dim);

/// With two dimensions swapped.
Tensor transpose(TensorArg input, std::int64_t dim0, std::int64_t dim1);

/// The same three in place: every handle to `input` sees the new shape, while earlier views of it
/// keep theirs.
Tensor squeeze_(TensorArg input, const DimsArg& dim = std::nullopt);
Tensor unsqueeze_(TensorArg input, std::int64_t dim);
Tensor transpose_(TensorArg input, std::int64_t dim0, std::int64_t dim1);

/// With dimension `dims[i]` in place `i`.
Tensor permute(TensorArg input, const Dims& dims);

/// Broadcast to `size`, where -1 keeps a dimension as it is.
Tensor expand(TensorArg input, const Shape& size);

/// `length` elements from `start` along `dim`.
Tensor narrow(TensorArg input, std::int64_t dim, std::int64_t start, std::int64_t length);

/// Python's `start:end:step` along `dim`, with a positive step.
Tensor slice(TensorArg input, std::int64_t dim, std::optional<std::int64_t> start = {},
             std::optional<std::int64_t> end = {}, std::int64_t step = 1);

/// Position `index` of `dim`, without that dimension. Along a sharded dimension it is a copy; to
/// write there, use `narrow`.
Tensor select(TensorArg input, std::int64_t dim, std::int64_t index);

/// At most `chunks` pieces along `dim`, all but the last of one size.
std::vector<Tensor> chunk(TensorArg input, std::int64_t chunks, std::int64_t dim = 0);

/// Pieces of `split_size` along `dim`; the last may be shorter.
std::vector<Tensor> split(TensorArg input, std::int64_t split_size, std::int64_t dim = 0);

/// Pieces of the given sizes along `dim`.
std::vector<Tensor> split_with_sizes(TensorArg input, const Dims& split_sizes,
                                     std::int64_t dim = 0);

/// A new tensor that joins `tensors` along `dim`.
Tensor cat(const TensorListArg& tensors, std::int64_t dim = 0, const OutOptions& options = {});
inline Tensor cat(const TensorListArg& tensors, const OutOptions& options) {
  return cat(tensors, 0, options);
}

/// A new tensor that joins `tensors` along a new dimension `dim`.
Tensor stack(const TensorListArg& tensors, std::int64_t dim = 0, const OutOptions& options = {});
inline Tensor stack(const TensorListArg& tensors, const OutOptions& options) {
  return stack(tensors, 0, options);
}

/// A row-major copy, or `input` itself if it is row-major.
Tensor contiguous(TensorArg input);

}  // namespace tessera
