#pragma once

#include <tessera/extend/array.h>

#include "src/array/kernel.h"

namespace tessera::kernels {

// The weights softmax(scale * query key^T + mask), taken over the keys, and the values that they
// mix. A row whose scores are all -inf has weights of zero.
//
// Query, key and value have one floating dtype, and arithmetic is in its accumulator. Inputs have
// any strides, broadcast ones too. Outputs have a last stride of 1 and any others. No dimension is
// empty.
struct Attention {
  const Array& query;  // [batch, heads, rows, size]
  const Array& key;    // [batch, key_heads, keys, size]
  const Array& value;  // [batch, key_heads, keys, value_size]
  // [batch, heads, rows, keys], or left out. It has a floating dtype and is added to the scores,
  // or is bool, where false stands for -inf.
  const Array& mask;
  double scale = 1;
  // Row i then sees only the keys up to and including `first_row + i`.
  bool is_causal = false;
  std::int64_t first_row = 0;
  // Head h uses key head `(first_head + h) / group`. Each key head is used, and `first_head` is
  // less than `group`.
  std::int64_t group = 1;
  std::int64_t first_head = 0;

  Device device() const { return query.device(); }
};

// `out` is [batch, heads, rows, value_size], in the query's dtype. `log_sums` is [batch, heads,
// rows], row-major, in the accumulator's: the logsumexp of each row's scores.
inline constinit Kernel<const Attention&, const Array& /*out*/, const Array& /*log_sums*/>
    attention{"attention"};

struct AttentionGradients {
  // What `attention` wrote, here with any strides, and the gradient of `out`.
  const Array& out;
  const Array& log_sums;
  const Array& grad_out;
  // Overwritten. Each has the shape of its input, and the query's dtype or the accumulator's. A
  // key head gets the sum over the heads that use it.
  const Array& query;
  const Array& key;
  const Array& value;
  // The gradient of the scores after masking. Usually left out.
  const Array& mask;
};
inline constinit Kernel<const Attention&, const AttentionGradients&> attention_backward{
    "attention_backward"};

}  // namespace tessera::kernels
