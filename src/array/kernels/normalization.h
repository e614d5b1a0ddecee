#pragma once

#include "src/array/kernels/rows.h"

// Weights, biases and their gradients are contiguous, with `rows.length` elements of the summary's
// dtype. Any of them may be left out.
namespace tessera::kernels {

// The summary is of `moments`; unless `centers`, the mean is taken to be 0. With
// `scale = 1 / sqrt(squares / count + eps)`, the output is `(x - mean) * scale * weight + bias`.
struct Normalize {
  Rows rows;
  Phase phase;
  const Array& summary;
  RowData input;
  RowData output;
  const Array& weight;
  const Array& bias;
  double eps = 0;
  bool centers = true;

  Device device() const { return summary.device(); }
};
inline constinit Kernel<const Normalize&> normalize{"normalize"};

// `moments` is the forward summary. With `h = grad * weight` and `z = (x - mean) * scale`, the
// summary has two fields: `a`, the sum of `h`, and `b`, the sum of `h * z`. The output is
// `(h - a / count - z * b / count) * scale`, without the term in `a` unless `centers`.
//
// The phases that write the output also overwrite `weight_grad` with the sum of `grad * z` over all
// rows, and `bias_grad` with that of `grad`: zeros if there are no rows.
struct NormalizeBackward {
  Rows rows;
  Phase phase;
  const Array& summary;
  const Array& moments;
  RowData input;
  RowData grad;
  RowData output;
  const Array& weight;
  const Array& weight_grad;
  const Array& bias_grad;
  double eps = 0;
  bool centers = true;

  Device device() const { return summary.device(); }
};
inline constinit Kernel<const NormalizeBackward&> normalize_backward{"normalize_backward"};

}  // namespace tessera::kernels
