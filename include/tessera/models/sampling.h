#pragma once

#include <tessera/io/tokenizer.h>
#include <tessera/models/language_model.h>
#include <tessera/random.h>

namespace tessera::models {

struct SamplerOptions {
  /// Divides the scores. 0 always takes the best.
  double temperature = 1;
  /// Draws among this many of the best tokens. 0 is all of them.
  std::int64_t top_k = 0;
  std::uint64_t seed = 0;
  /// The most tokens that the model sees; 0 is its context. When they are reached, it goes on from
  /// the later half of them.
  std::int64_t window = 0;
};

/// Continues a text token by token, with a cache of keys and values. Scores stay sharded: ranks
/// exchange only their best candidates. With one seed, every mesh draws the same numbers.
class Sampler {
 public:
  /// Throws if the prompt is empty, exceeds the window or has a token that the model lacks.
  Sampler(LanguageModel model, std::vector<Token> prompt, const SamplerOptions& options = {});

  /// All ranks call it, and get the same token.
  Token next();

 private:
  Token draw(const Tensor& scores);

  LanguageModel model_;
  SamplerOptions options_;
  Generator generator_;
  std::vector<Token> window_;
  LanguageModel::Cache cache_;
};

}  // namespace tessera::models
