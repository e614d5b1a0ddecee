#pragma once

#include <tessera/nn/layers.h>

#include <array>

namespace tessera::nn {

struct RotaryOptions {
  /// Pair `i` of a head turns by `base^(-2i / head_width)` for each position.
  double base = 10000;
  /// Slows the turning by this factor, for a longer context.
  double factor = 1;
  /// If not 0, only slow pairs are slowed, as in Llama 3: fully those that make fewer than
  /// `low_turns` in this many positions, and not at all those that make more than `high_turns`.
  std::int64_t original_context = 0;
  double low_turns = 1;
  double high_turns = 4;

  bool operator==(const RotaryOptions&) const = default;
};

/// The angles of a run of positions, as `[length, 1, head_width / 2]`.
struct Rotation {
  Tensor cos, sin;

  /// Turns `[..., length, heads, head_width]`, pairing the first half of each head with the second.
  /// Without angles it returns `heads` itself.
  Tensor operator()(const Tensor& heads) const;
};

/// Rotary position embedding. It has no parameters.
class RotaryEmbedding {
 public:
  RotaryEmbedding(const Module& module, std::int64_t head_width, const RotaryOptions& options = {});

  /// The rotation of `length` positions from `start`, which all layers can share.
  Rotation operator()(std::int64_t start, std::int64_t length) const;

 private:
  Tensor speeds_;
  DType dtype_;
};

/// The keys and values of the positions that one attention layer has seen, for generation. Copies
/// of it may go on with different tokens.
class KeyValueCache {
 public:
  /// How many positions it holds.
  std::int64_t length() const { return length_; }
  /// Appends two tensors of `[batch, heads, positions, head_width]`, and returns all that it holds.
  /// Throws if they have a history, or other sizes than those before.
  std::array<Tensor, 2> extend(const Tensor& keys, const Tensor& values);

 private:
  std::array<Tensor, 2> held_;
  // Of its own last writes. Another one is that of a copy, which has taken the spare room.
  std::array<std::uint64_t, 2> versions_ = {};
  std::int64_t length_ = 0;
};

struct SelfAttentionOptions {
  /// Fewer than `heads` makes groups of query heads share a key and a value. 0 is `heads`.
  std::int64_t key_heads = 0;
  /// 0 is `width / heads`.
  std::int64_t head_width = 0;
  bool is_causal = true;
  /// Of the projections of the query, the key and the value, and of the last projection.
  LinearOptions input = {};
  LinearOptions output = {};
  /// The names of those four.
  std::array<std::string_view, 4> names = {"q", "k", "v", "out"};
};

/// Multi-head attention of a sequence to itself. Tensor parallelism keeps each key head whole and
/// with its queries, so the number of ranks need not divide the heads.
class SelfAttention {
 public:
  /// Throws if the sizes do not fit each other.
  SelfAttention(const Module& module, std::int64_t width, std::int64_t heads,
                const SelfAttentionOptions& options = {});

  /// Takes and gives `[batch, length, width]`. With a cache, `x` follows the positions in it.
  Tensor operator()(const Tensor& x, const Rotation& rotation = {},
                    KeyValueCache* cache = nullptr) const;

 private:
  std::int64_t heads_, key_heads_, head_width_;
  bool is_causal_;
  Linear query_, key_, value_, output_;
};

}  // namespace tessera::nn
