#include <tessera/ops/pointwise.h>

#include "src/models/network.h"

namespace tessera::models {
namespace {

struct Block {
  Block(const nn::Module& module, const Config& config, nn::Dropout drop)
      : attention_norm(module / "input_layernorm", config.width, config.norm_eps),
        attention(module / "self_attn", config.width, config.heads,
                  {.key_heads = config.key_heads,
                   .head_width = config.head_width,
                   .input = projection_options(config, config.attention_bias, false),
                   .output = projection_options(config, config.attention_bias, true),
                   .names = {"q_proj", "k_proj", "v_proj", "o_proj"}}),
        mlp_norm(module / "post_attention_layernorm", config.width, config.norm_eps),
        gate(module / "mlp.gate_proj", config.width, config.hidden,
             projection_options(config, config.mlp_bias, false)),
        up(module / "mlp.up_proj", config.width, config.hidden,
           projection_options(config, config.mlp_bias, false)),
        down(module / "mlp.down_proj", config.hidden, config.width,
             projection_options(config, config.mlp_bias, true)),
        drop(std::move(drop)) {}

  Tensor operator()(const Tensor& input, const nn::Rotation& rotation,
                    nn::KeyValueCache* cache) const {
    const Tensor x = input + drop(attention(attention_norm(input), rotation, cache));
    const Tensor normalized = mlp_norm(x);
    const Tensor opening = silu(gate(normalized));
    return x + drop(down(opening * up(normalized)));
  }

  nn::RMSNorm attention_norm;
  nn::SelfAttention attention;
  nn::RMSNorm mlp_norm;
  nn::Linear gate, up, down;
  nn::Dropout drop;
};

Network build(const nn::Module& root, const Config& config, const nn::Dropout& drop) {
  const nn::Module model = root / "model";
  const nn::Embedding tokens(model / "embed_tokens", config.vocab, config.width,
                             nn::normal(kInitialDeviation));
  std::vector<Network::Block> blocks;
  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    blocks.emplace_back(Block(model / "layers" / layer, config, drop));
  }
  return {.embed = [=](const Tensor& ids, std::int64_t /*start*/) { return drop(tokens(ids)); },
          .rotary = nn::RotaryEmbedding(model, config.head_width, config.rotary),
          .blocks = std::move(blocks),
          .final_norm = nn::RMSNorm(model / "norm", config.width, config.norm_eps),
          .token_table = tokens.weight()};
}

}  // namespace

const Blueprint& llama_blueprint() {
  static const Blueprint blueprint = {build,
                                      "*.embed_tokens",
                                      {"*.[qkv]_proj", "*.gate_proj", "*.up_proj"},
                                      {"*.o_proj", "*.down_proj"},
                                      "*norm"};
  return blueprint;
}

}  // namespace tessera::models
