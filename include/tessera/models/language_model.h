#pragma once

#include <tessera/nn/attention.h>

#include <memory>
#include <vector>

namespace tessera::models {

/// GPT-2 has learned positions, layer norms, GELU and biases. Llama has rotary positions, RMS norms
/// and a gated MLP.
enum class Family { gpt2, llama };

/// The defaults are those of the published GPT-2 of 124 million parameters.
struct Config {
  Family family = Family::gpt2;
  std::int64_t vocab = 50257;
  /// The most tokens in a sequence.
  std::int64_t context = 1024;
  std::int64_t layers = 12;
  std::int64_t heads = 12;
  std::int64_t width = 768;
  /// The features of the MLP. 0 is `4 * width`.
  std::int64_t hidden = 0;
  double norm_eps = 1e-5;
  /// Whether the head's weight is the token embedding.
  bool tied_head = true;

  /// The rest is Llama's. 0 is `heads`.
  std::int64_t key_heads = 0;
  /// 0 is `width / heads`.
  std::int64_t head_width = 0;
  bool attention_bias = false;
  bool mlp_bias = false;
  nn::RotaryOptions rotary = {};

  bool operator==(const Config&) const = default;
};

struct ModelOptions {
  /// Of the parameters.
  DType dtype = f32;
  /// Of products, such as bf16. By default that of the parameters.
  std::optional<DType> compute_dtype = {};
  /// Splits parameters, gradients and optimizer state along `dp`. A mesh with an axis `fsdp` splits
  /// them along that one instead, with or without this option.
  bool fully_sharded = false;
  /// See `nn::FullyShardedOptions`.
  bool keep_gathered = false;
  /// Splits norms and the residual stream by position, along `tp`.
  bool sequence_parallel = false;
  /// Keeps only each block's input, and runs the block again in the backward pass.
  bool recompute = false;
  /// Of the embeddings and of what each layer adds to them, while in training.
  double dropout = 0;
  /// Without it the parameters are left uninitialised, for weights that will be loaded.
  bool initialize = true;
};

/// A GPT-2 or a Llama. Copies share the parameters.
///
/// The mesh decides placements and nothing else. It may have the axes `dp` and `fsdp`, which split
/// the batch, and `tp`, which splits the vocabulary, the attention heads and the MLP. None has to
/// divide what it splits.
class LanguageModel {
 public:
  /// What the layers keep of earlier tokens. It starts empty.
  using Cache = std::vector<nn::KeyValueCache>;

  /// Draws the parameters from `mesh_generator()`, each rank only its own parts. Throws if the
  /// sizes do not fit each other or the mesh has another axis.
  LanguageModel(const Config& config, const Mesh& mesh, const ModelOptions& options = {});

  /// The scores of the next token at each position: `[batch, length]` integers give
  /// `[batch, length, vocab]`.
  Tensor logits(const Tensor& tokens) const;
  /// The mean cross-entropy of `logits(tokens)` against `targets`, of the shape of `tokens`.
  Tensor loss(const Tensor& tokens, const Tensor& targets) const;
  /// Adds `tokens` to those in `cache`, and gives the scores of the one after, `[batch, vocab]`.
  /// It records no history. Throws if the tokens together exceed the context.
  Tensor next_logits(const Tensor& tokens, Cache& cache) const;

  /// Switches dropout on, as it is at first, or off.
  void set_training(bool is_training) const;
  /// The layout of tokens and targets that shares the batch out. Under any other the results are
  /// the same.
  const Layout& batch_layout() const;
  /// Named as in the published weights, and matrices are `[out, in]`. GPT-2's names lack
  /// `transformer.`, and have `attn.q`, `attn.k` and `attn.v` for `attn.c_attn`. A head that is not
  /// tied is `lm_head.weight`.
  const nn::Parameters& parameters() const;
  /// What it was made with, with the sizes that were left at 0 filled in.
  const Config& config() const { return config_; }

 private:
  struct Parts;

  Tensor features(const Tensor& tokens, Cache* cache) const;

  Config config_;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace tessera::models
