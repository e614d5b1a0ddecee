#pragma once

#include <tessera/nn/parameters.h>

#include <vector>

namespace tessera::models {

/// The defaults are those of the published model of 124 million parameters.
struct Gpt2Config {
  std::int64_t vocab = 50257;
  /// The most tokens in a sequence.
  std::int64_t context = 1024;
  std::int64_t layers = 12;
  std::int64_t heads = 12;
  std::int64_t width = 768;
  DType dtype = f32;
};

/// GPT-2, with its head tied to the token embedding and without dropout.
///
/// The mesh decides placements and nothing else. It may have the axes `dp`, which splits the batch,
/// and `tp`, which splits the vocabulary, the attention heads and the MLP. Neither has to divide
/// what it splits.
class Gpt2 {
 public:
  /// Draws the parameters from `mesh_generator()`, each rank only its own parts. Throws if the
  /// sizes do not fit each other or the mesh has another axis.
  Gpt2(const Gpt2Config& config, const Mesh& mesh);

  /// The scores of the next token at each position: `[batch, length]` integers give
  /// `[batch, length, vocab]`.
  Tensor logits(const Tensor& tokens) const;
  /// The mean cross-entropy of `logits(tokens)` against `targets`, of the shape of `tokens`.
  Tensor loss(const Tensor& tokens, const Tensor& targets) const;

  /// The layout of tokens and targets that shares the batch out along `dp`. Under any other the
  /// results are the same.
  Layout batch_layout() const;
  /// Named as in the published weights, with `attn.q`, `attn.k` and `attn.v` for `attn.c_attn`.
  /// Matrices are `[out, in]`.
  const nn::Parameters& parameters() const { return parameters_; }
  /// What it was made with.
  const Gpt2Config& config() const { return config_; }

 private:
  struct Affine {
    Tensor weight, bias;
  };
  struct Block {
    Affine attention_norm, query, key, value, attention_out, mlp_norm, up, down;
  };

  Tensor attention(const Block& block, const Tensor& x) const;

  Gpt2Config config_;
  Mesh mesh_;
  nn::Parameters parameters_;
  Tensor token_table_, position_table_;
  std::vector<Block> blocks_;
  Affine final_norm_;
};

}  // namespace tessera::models
