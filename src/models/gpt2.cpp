#include <tessera/ops/pointwise.h>
#include <tessera/ops/views.h>

#include "src/models/network.h"

namespace tessera::models {
namespace {

struct Block {
  Block(const nn::Module& module, const Config& config, nn::Dropout drop)
      : attention_norm(module / "ln_1", config.width, config.norm_eps),
        attention(module / "attn", config.width, config.heads,
                  {.input = projection_options(config, true, false),
                   .output = projection_options(config, true, true),
                   .names = {"q", "k", "v", "c_proj"}}),
        mlp_norm(module / "ln_2", config.width, config.norm_eps),
        up(module / "mlp.c_fc", config.width, config.hidden,
           projection_options(config, true, false)),
        down(module / "mlp.c_proj", config.hidden, config.width,
             projection_options(config, true, true)),
        drop(std::move(drop)) {}

  Tensor operator()(const Tensor& input, const nn::Rotation& /*rotation*/,
                    nn::KeyValueCache* cache) const {
    const Tensor x = input + drop(attention(attention_norm(input), {}, cache));
    return x + drop(down(gelu(up(mlp_norm(x)), {.approximate = "tanh"})));
  }

  nn::LayerNorm attention_norm;
  nn::SelfAttention attention;
  nn::LayerNorm mlp_norm;
  nn::Linear up, down;
  nn::Dropout drop;
};

Network build(const nn::Module& root, const Config& config, const nn::Dropout& drop) {
  require(config.key_heads == config.heads && config.head_width * config.heads == config.width,
          "GPT-2 has a key for each head and heads that fill its width, but got {} heads of {} "
          "with {} keys in a width of {}",
          config.heads, config.head_width, config.key_heads, config.width);
  const nn::Init init = nn::normal(kInitialDeviation);
  const nn::Embedding tokens(root / "wte", config.vocab, config.width, init);
  const nn::Embedding positions(root / "wpe", config.context, config.width, init);
  std::vector<Network::Block> blocks;
  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    blocks.emplace_back(Block(root / "h" / layer, config, drop));
  }
  return {.embed =
              [=](const Tensor& ids, std::int64_t start) {
                const Tensor meanings = tokens(ids);
                return drop(meanings + narrow(positions.weight().value(), 0, start, ids.size(1)));
              },
          .rotary = {},
          .blocks = std::move(blocks),
          .final_norm = nn::LayerNorm(root / "ln_f", config.width, config.norm_eps),
          .token_table = tokens.weight()};
}

}  // namespace

const Blueprint& gpt2_blueprint() {
  static const Blueprint blueprint = {
      build, "wte", {"*.attn.[qkv]", "*.c_fc"}, {"*.c_proj"}, "*ln_?"};
  return blueprint;
}

}  // namespace tessera::models
