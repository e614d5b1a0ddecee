#include <tessera/models/sampling.h>
#include <tessera/ops/indexing.h>
#include <tessera/ops/pointwise.h>
#include <tessera/ops/selection.h>

#include <cmath>

namespace tessera::models {

Sampler::Sampler(LanguageModel model, std::vector<Token> prompt, const SamplerOptions& options)
    : model_(std::move(model)),
      options_(options),
      generator_{.seed = options.seed},
      window_(std::move(prompt)) {
  const Config& config = model_.config();
  if (options_.window == 0) options_.window = config.context;
  require(options.temperature >= 0 && options.top_k >= 0 && options_.window <= config.context,
          "sampling needs a temperature and a top_k of at least 0 and a window of at most {}, but "
          "got {}, {} and {}",
          config.context, options.temperature, options.top_k, options.window);
  require(!window_.empty(), "the prompt is empty: the model needs a token to continue from");
  require(std::ssize(window_) <= options_.window,
          "the prompt has {} tokens, but the model sees at most {}", window_.size(),
          options_.window);
  for (const Token token : window_) {
    require(token >= 0 && token < config.vocab,
            "the prompt has the token {}, but the model's vocabulary has only {}", token,
            config.vocab);
  }
}

Token Sampler::next() {
  if (std::ssize(window_) > options_.window) {
    window_.erase(window_.begin(), window_.end() - (options_.window + 1) / 2);
    cache_.clear();
  }
  const std::vector<std::int64_t> unseen(
      window_.begin() + (cache_.empty() ? 0 : cache_[0].length()), window_.end());
  const Tensor tokens =
      tensor(unseen, {1, std::ssize(unseen)}, {.device = model_.batch_layout().mesh().device()});
  window_.push_back(draw(model_.next_logits(tokens, cache_)));
  return window_.back();
}

// The best score after adding Gumbel noise is a draw from the softmax.
Token Sampler::draw(const Tensor& scores) {
  ValuesAndIndices candidates = {scores.to(accumulator_of(scores.dtype())), {}};
  if (options_.temperature > 0) {
    if (options_.top_k > 0 && options_.top_k < scores.size(1)) {
      candidates = topk(candidates.values, options_.top_k);
    }
    const Tensor uniform = rand_like(candidates.values, {.generator = &generator_});
    candidates.values = candidates.values - options_.temperature * log(-log(uniform));
  }
  const auto [best, place] = max_dim(candidates.values, 1, {.keepdim = true});
  require(!std::isnan(best.item<double>()), "the model's scores are NaN: its weights are damaged");
  return (candidates.indices.defined() ? gather(candidates.indices, 1, place) : place)
      .item<Token>();
}

}  // namespace tessera::models
