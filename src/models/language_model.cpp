#include <tessera/gradients.h>
#include <tessera/ops/losses.h>
#include <tessera/ops/views.h>

#include <cmath>

#include "src/models/network.h"

namespace tessera::models {
namespace {

// Far above any published model, and low enough that no product of two sizes overflows.
constexpr std::int64_t kMostLayers = 1 << 12, kLargestSize = 1 << 24;

Config completed(Config config) {
  const auto check = [](std::string_view name, std::int64_t size, std::int64_t least,
                        std::int64_t most) {
    require(size >= least && size <= most, "a model's {} must be from {} to {}, but is {}", name,
            least, most, size);
  };
  check("vocab", config.vocab, 1, kLargestSize);
  check("context", config.context, 1, kLargestSize);
  check("layers", config.layers, 1, kMostLayers);
  check("heads", config.heads, 1, kLargestSize);
  check("width", config.width, 1, kLargestSize);
  check("hidden", config.hidden, 0, kLargestSize);
  check("key_heads", config.key_heads, 0, kLargestSize);
  check("head_width", config.head_width, 0, kLargestSize);
  require(config.head_width > 0 || config.width % config.heads == 0,
          "the model's {} heads do not divide its width of {}: change one of them", config.heads,
          config.width);
  if (config.hidden == 0) config.hidden = 4 * config.width;
  if (config.key_heads == 0) config.key_heads = config.heads;
  if (config.head_width == 0) config.head_width = config.width / config.heads;
  return config;
}

const Blueprint& blueprint_of(const Config& config) {
  return config.family == Family::gpt2 ? gpt2_blueprint() : llama_blueprint();
}

void split_layers(nn::Parallel& parallel, const Config& config, bool by_sequence) {
  const Blueprint& blueprint = blueprint_of(config);
  parallel.tensor("tp", blueprint.token_table, 0);
  if (!config.tied_head) parallel.tensor("tp", "lm_head", 0);
  for (const char* pattern : blueprint.first_projections) parallel.tensor("tp", pattern, 0);
  for (const char* pattern : blueprint.second_projections) parallel.tensor("tp", pattern, 1);
  if (!by_sequence) return;
  parallel.sequence("tp", blueprint.token_table).sequence("tp", blueprint.norms);
  for (const char* pattern : blueprint.second_projections) parallel.sequence("tp", pattern);
}

nn::Parallel styles_for(const Config& config, const Mesh& mesh, const ModelOptions& options) {
  nn::Parallel parallel(mesh);
  const bool shards_dp = options.fully_sharded && !mesh.has_axis("fsdp");
  for (const Axis& axis : mesh.axes()) {
    if (axis.name == "tp") {
      split_layers(parallel, config, options.sequence_parallel);
    } else if (axis.name == "fsdp" || (axis.name == "dp" && shards_dp)) {
      parallel.fully_sharded(axis.name, "*", {.keep_gathered = options.keep_gathered});
    } else {
      require(axis.name == "dp",
              "mesh {} has an unknown axis '{}': the model takes dp, which splits the batch, fsdp, "
              "which splits the batch and the stored weights, and tp, which splits the layers",
              mesh, axis.name);
      parallel.data(axis.name);
    }
  }
  if (options.compute_dtype) parallel.compute_in(*options.compute_dtype);
  return parallel;
}

nn::Linear make_head(const nn::Module& root, const Config& config, const Network& network) {
  if (config.tied_head) return {root / "lm_head", network.token_table};
  return {root / "lm_head", config.width, config.vocab, projection_options(config, false, false)};
}

}  // namespace

struct LanguageModel::Parts {
  Parts(const Config& config, const nn::Parallel& parallel, const ModelOptions& options)
      : batch_layout(parallel.batch_layout()),
        recomputes(options.recompute),
        root(parallel, {.dtype = options.dtype, .initialize = options.initialize}),
        network(blueprint_of(config).build(root, config, nn::Dropout(root, options.dropout))),
        head(make_head(root, config, network)) {}

  Layout batch_layout;
  bool recomputes;
  nn::Module root;
  Network network;
  nn::Linear head;
};

nn::LinearOptions projection_options(const Config& config, bool bias, bool adds_to_stream) {
  const double gain = adds_to_stream ? 1 / std::sqrt(2.0 * config.layers) : 1;
  return {.bias = bias,
          .weight_init = nn::normal(gain * kInitialDeviation),
          .bias_init = nn::constant(0)};
}

LanguageModel::LanguageModel(const Config& config, const Mesh& mesh, const ModelOptions& options)
    : config_(completed(config)),
      parts_(std::make_shared<Parts>(config_, styles_for(config_, mesh, options), options)) {}

Tensor LanguageModel::features(const Tensor& tokens, Cache* cache) const {
  const Network& network = parts_->network;
  const std::int64_t start = cache != nullptr ? cache->front().length() : 0;
  require(
      tokens.dim() == 2 && start + tokens.size(1) <= config_.context,
      "the model takes tokens of shape [batch, length], with a length of at most {}, but got {}",
      config_.context - start, tokens.shape());
  Tensor x = network.embed(tokens, start);
  const nn::Rotation rotation =
      network.rotary ? (*network.rotary)(start, tokens.size(1)) : nn::Rotation();
  for (std::size_t layer = 0; layer < network.blocks.size(); ++layer) {
    const Scope scope(fmt::format("layer {}", layer));
    nn::KeyValueCache* seen = cache != nullptr ? &(*cache)[layer] : nullptr;
    const auto block = [parts = parts_, layer, rotation, seen](const Tensor& input) {
      return parts->network.blocks[layer](input, rotation, seen);
    };
    x = parts_->recomputes && is_grad_enabled() ? recompute(block, x) : block(x);
  }
  return x;
}

Tensor LanguageModel::logits(const Tensor& tokens) const {
  return parts_->head(parts_->network.final_norm(features(tokens, nullptr)));
}

Tensor LanguageModel::loss(const Tensor& tokens, const Tensor& targets) const {
  require(targets.shape() == tokens.shape(),
          "the model needs one target for each token, but got shapes {} and {}", targets.shape(),
          tokens.shape());
  return cross_entropy(flatten(logits(tokens), 0, 1), flatten(targets), {.wide = true});
}

Tensor LanguageModel::next_logits(const Tensor& tokens, Cache& cache) const {
  require(tokens.dim() != 2 || tokens.size(1) > 0, "the model needs a token to continue from");
  require(cache.empty() || std::ssize(cache) == config_.layers,
          "the cache has {} layers, but the model {}", cache.size(), config_.layers);
  cache.resize(config_.layers);
  const NoGrad no_grad;
  const Tensor last = narrow(features(tokens, &cache), 1, -1, 1);
  return squeeze(parts_->head(parts_->network.final_norm(last)), 1);
}

void LanguageModel::set_training(bool is_training) const { parts_->root.set_training(is_training); }

const Layout& LanguageModel::batch_layout() const { return parts_->batch_layout; }

const nn::Parameters& LanguageModel::parameters() const { return parts_->root.parameters(); }

}  // namespace tessera::models
