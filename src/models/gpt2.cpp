#include <tessera/models/gpt2.h>
#include <tessera/tessera.h>

#include <cmath>

namespace tessera::models {
namespace {

constexpr double kInitialDeviation = 0.02;

void check(const Gpt2Config& config, const Mesh& mesh) {
  require(config.vocab > 0 && config.context > 0 && config.layers > 0 && config.heads > 0 &&
              config.width > 0,
          "GPT-2 needs positive sizes, but got vocab {}, context {}, layers {}, heads {}, width {}",
          config.vocab, config.context, config.layers, config.heads, config.width);
  require(config.width % config.heads == 0,
          "GPT-2's {} heads do not divide its width of {}: change one of them", config.heads,
          config.width);
  require(is_floating(config.dtype), "GPT-2 needs a floating dtype, but got {}", config.dtype);
  for (const Axis& axis : mesh.axes()) {
    require(axis.name == "dp" || axis.name == "tp",
            "mesh {} has an unknown axis '{}': GPT-2 takes dp, which splits the batch, and tp, "
            "which splits the model",
            mesh, axis.name);
  }
}

// `dim` sharded along `axis`, if the mesh has more than one rank there.
Layout sharded(const Mesh& mesh, std::string_view axis, int dim) {
  if (!mesh.has_axis(axis) || mesh.size(axis) == 1) return Layout::replicated(mesh);
  return {mesh, {{axis, Shard(dim)}}};
}

// `dim` sharded along `tp` in whole heads; no rank has two more than another.
Layout sharded_by_heads(const Gpt2Config& config, const Mesh& mesh, int dim) {
  Layout layout = sharded(mesh, "tp", dim);
  if (layout.is_replicated()) return layout;
  const int ranks = mesh.size("tp");
  std::vector<std::int64_t> cuts;
  for (int rank = 0; rank <= ranks; ++rank) {
    cuts.push_back((config.heads * rank + ranks - 1) / ranks * (config.width / config.heads));
  }
  return layout.with_cuts(dim, std::move(cuts));
}

// All that the model knows of sharding. Each pair of projections splits the outputs of the first
// and the inputs of the second, so that nothing moves between them.
Layout layout_of(std::string_view name, const Gpt2Config& config, const Mesh& mesh) {
  const auto has = [&](std::string_view part) { return name.find(part) != name.npos; };
  if (has("attn.q.") || has("attn.k.") || has("attn.v.")) return sharded_by_heads(config, mesh, 0);
  if (has("attn.c_proj.weight")) return sharded_by_heads(config, mesh, 1);
  if (has("mlp.c_fc.") || has("wte.")) return sharded(mesh, "tp", 0);
  if (has("mlp.c_proj.weight")) return sharded(mesh, "tp", 1);
  return Layout::replicated(mesh);
}

}  // namespace

Gpt2::Gpt2(const Gpt2Config& config, const Mesh& mesh) : config_(config), mesh_(mesh) {
  check(config, mesh);
  const std::int64_t width = config.width;
  const FactoryOptions options = {.dtype = config.dtype};

  const auto vector = [&](const std::string& name, std::int64_t size, double value) {
    return parameters_.add(name, full({size}, value, layout_of(name, config, mesh), options));
  };
  const auto matrix = [&](const std::string& name, const Shape& shape, double gain = 1) {
    const Tensor normal = randn(shape, layout_of(name, config, mesh), options);
    return parameters_.add(name, mul_(normal, gain * kInitialDeviation));
  };
  const auto norm = [&](const std::string& name) -> Affine {
    return {vector(name + ".weight", width, 1), vector(name + ".bias", width, 0)};
  };
  const auto projection = [&](const std::string& name, const Shape& shape, double gain) -> Affine {
    return {matrix(name + ".weight", shape, gain), vector(name + ".bias", shape[0], 0)};
  };

  token_table_ = matrix("wte.weight", {config.vocab, width});
  position_table_ = matrix("wpe.weight", {config.context, width});
  // What adds to the residual stream starts smaller, so that its variance does not grow with depth.
  const double residual_gain = 1 / std::sqrt(2.0 * config.layers);
  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string prefix = fmt::format("h.{}.", layer);
    blocks_.push_back({
        .attention_norm = norm(prefix + "ln_1"),
        .query = projection(prefix + "attn.q", {width, width}, 1),
        .key = projection(prefix + "attn.k", {width, width}, 1),
        .value = projection(prefix + "attn.v", {width, width}, 1),
        .attention_out = projection(prefix + "attn.c_proj", {width, width}, residual_gain),
        .mlp_norm = norm(prefix + "ln_2"),
        .up = projection(prefix + "mlp.c_fc", {4 * width, width}, 1),
        .down = projection(prefix + "mlp.c_proj", {width, 4 * width}, residual_gain),
    });
  }
  final_norm_ = norm("ln_f");
}

Layout Gpt2::batch_layout() const { return sharded(mesh_, "dp", 0); }

Tensor Gpt2::attention(const Block& block, const Tensor& x) const {
  const auto heads = [&](const Affine& projection) {
    const Shape shape = {x.size(0), x.size(1), config_.heads, config_.width / config_.heads};
    return transpose(reshape(linear(x, projection.weight, projection.bias), shape), 1, 2);
  };
  const Tensor query = heads(block.query), key = heads(block.key), value = heads(block.value);
  const Tensor mixed = scaled_dot_product_attention(query, key, value, {.is_causal = true});
  return linear(flatten(transpose(mixed, 1, 2), 2), block.attention_out.weight,
                block.attention_out.bias);
}

Tensor Gpt2::logits(const Tensor& tokens) const {
  require(tokens.dim() == 2 && tokens.size(1) <= config_.context,
          "GPT-2 takes tokens of shape [batch, length], with a length of at most {}, but got {}",
          config_.context, tokens.shape());
  const auto normalized = [&](const Tensor& x, const Affine& norm) {
    return layer_norm(x, {config_.width}, norm.weight, norm.bias);
  };

  Tensor x = embedding(tokens, token_table_) + narrow(position_table_, 0, 0, tokens.size(1));
  for (const Block& block : blocks_) {
    x = x + attention(block, normalized(x, block.attention_norm));
    const Tensor hidden = linear(normalized(x, block.mlp_norm), block.up.weight, block.up.bias);
    x = x + linear(gelu(hidden, {.approximate = "tanh"}), block.down.weight, block.down.bias);
  }
  return linear(normalized(x, final_norm_), token_table_);
}

Tensor Gpt2::loss(const Tensor& tokens, const Tensor& targets) const {
  require(targets.shape() == tokens.shape(),
          "GPT-2 needs one target for each token, but got shapes {} and {}", targets.shape(),
          tokens.shape());
  return cross_entropy(flatten(logits(tokens), 0, 1), flatten(targets));
}

}  // namespace tessera::models
