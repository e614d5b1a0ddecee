#pragma once

#include <tessera/arguments.h>

#include <string_view>

/// Losses. `reduction` is "mean", "sum" or "none". A reduced loss is always replicated, so any rank
/// may read it alone.
namespace tessera {

struct NllLossOptions {
  /// Targets with this value add nothing to the loss, its divisor or its gradient.
  std::int64_t ignore_index = -100;
  /// "mean" divides by the total weight of the targets that are not ignored.
  std::string_view reduction = "mean";
  Out out = {};
};

/// The negated log-probability of each target, times its class's `weight`. `input` is `[classes]`
/// or `[batch, classes, ...]`, and `target` holds class indices, in that shape without the classes.
/// A target out of range is an error, thrown no later than the next read.
Tensor nll_loss(TensorArg input, const Tensor& target, const Tensor& weight = {},
                const NllLossOptions& options = {});
template <class = void>  // Loses the tie over a bare `{}`.
Tensor nll_loss(TensorArg input, const Tensor& target, const NllLossOptions& options) {
  return nll_loss(input, target, Tensor(), options);
}

struct CrossEntropyOptions {
  /// Targets with this value add nothing to the loss, its divisor or its gradient.
  std::int64_t ignore_index = -100;
  /// "mean" divides by the total weight of the targets that are not ignored.
  std::string_view reduction = "mean";
  /// The share of each target, from 0 to 1, that is spread evenly over all classes.
  double label_smoothing = 0;
  /// Gives the loss of a 16-bit input in f32, as converting the input first would, without the
  /// copy.
  bool wide = false;
  Out out = {};
};

/// `nll_loss` of the `log_softmax` of `input` over its classes, which is never stored. Sharded
/// classes stay where they are.
Tensor cross_entropy(TensorArg input, const Tensor& target, const Tensor& weight = {},
                     const CrossEntropyOptions& options = {});
template <class = void>
Tensor cross_entropy(TensorArg input, const Tensor& target, const CrossEntropyOptions& options) {
  return cross_entropy(input, target, Tensor(), options);
}

struct MseLossOptions {
  std::string_view reduction = "mean";
  Out out = {};
};

/// The squared differences of two floating tensors that broadcast together.
Tensor mse_loss(TensorArg input, const Tensor& target, const MseLossOptions& options = {});

}  // namespace tessera
