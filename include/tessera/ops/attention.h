#pragma once

#include <tessera/arguments.h>

namespace tessera {

struct AttentionOptions {
  /// Query row i sees only keys 0 to i. It may be combined with a mask.
  bool is_causal = false;
  /// By default 1 / sqrt(size).
  std::optional<double> scale = {};
  /// Lets each key and value head serve a group of neighbouring query heads.
  bool enable_gqa = false;
  Out out = {};
};

/// `softmax(scale * query key^T + attn_mask) value`, without ever holding all the scores.
///
/// `query` is [..., heads, rows, size], `key` [..., heads, keys, size] and `value` [..., heads,
/// keys, value_size]; the leading dimensions broadcast. `attn_mask` broadcasts to [..., heads,
/// rows, keys], and is floating or bool, where true means "attend". A row that sees no key gives
/// zeros.
///
/// Batches, heads and query rows split with no movement. The result has its dimensions in the
/// query's order in memory, so heads that were split off by a view merge again by a view.
Tensor scaled_dot_product_attention(TensorArg query, const Tensor& key, const Tensor& value,
                                    const Tensor& attn_mask = {},
                                    const AttentionOptions& options = {});
template <class = void>  // Loses the tie over a bare `{}`.
Tensor scaled_dot_product_attention(TensorArg query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  return scaled_dot_product_attention(query, key, value, Tensor(), options);
}

}  // namespace tessera
