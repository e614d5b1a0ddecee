#pragma once

#include <tessera/arguments.h>

/// Ops on floating images, `[batch, channels, height, width]` or the same without the batch. The
/// batch and the channels may be sharded, and nothing moves; height and width are made whole,
/// but for pooling to 1x1.
namespace tessera {

/// Each list is `{height, width}`, or one number for both.
struct Conv2dOptions {
  ByName by_name = {};
  DimsArg stride = 1;
  /// Zeros added at both edges.
  DimsArg padding = 0;
  /// The distance between the taps of a filter.
  DimsArg dilation = 1;
  /// Divides the channels into groups that do not mix.
  std::int64_t groups = 1;
  Out out = {};
};

/// The cross-correlation with `weight`, `[out channels, in channels / groups, height, width]`, plus
/// `bias`, `[out channels]`. Sharded input channels of a single group give a pending sum.
Tensor conv2d(TensorArg input, const Tensor& weight, const Tensor& bias = {},
              const Conv2dOptions& options = {});
template <class = void>  // Loses the tie over a bare `{}`.
Tensor conv2d(TensorArg input, const Tensor& weight, const Conv2dOptions& options) {
  return conv2d(input, weight, Tensor(), options);
}

/// The means over windows that bring the last two dimensions to `output_size`. Of `m` windows over
/// `n` elements, window `i` runs from `floor(i * n / m)` up to `ceil((i + 1) * n / m)`.
Tensor adaptive_avg_pool2d(TensorArg input, const DimsArg& output_size,
                           const OutOptions& options = {});

}  // namespace tessera
