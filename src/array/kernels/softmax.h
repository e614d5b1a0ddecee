#pragma once

#include "src/array/kernels/rows.h"

namespace tessera::kernels {

// The summary is of `exponentials`; fields after the first two are left alone. The output is
// `exp(x - greatest) * (1 / sum)`, or with `is_log` it is `(x - greatest) - log(sum)`. All of a row
// is NaN if its greatest element is infinite. To scale the rows, `finish` may be given any `sum`.
struct Softmax {
  Rows rows;
  Phase phase;
  const Array& summary;
  RowData input;
  RowData output = {};
  bool is_log = false;

  Device device() const { return summary.device(); }
};
inline constinit Kernel<const Softmax&> softmax{"softmax"};

// With `y` the forward `result` and `g` its gradient, the summary has one field, the sum `s` of
// `g * y`, and the output is `y * (g - s)`. With `is_log`, `s` is the sum of `g`, and the output is
// `g - exp(y) * s`.
struct SoftmaxBackward {
  Rows rows;
  Phase phase;
  const Array& summary;
  RowData result;
  RowData grad;
  RowData output;
  bool is_log = false;

  Device device() const { return summary.device(); }
};
inline constinit Kernel<const SoftmaxBackward&> softmax_backward{"softmax_backward"};

}  // namespace tessera::kernels
