#include <tessera/models/pretrained.h>

#include "tests/support/catch.h"
#include "tests/support/files.h"

namespace tessera::test {
namespace {

using models::Config;
using models::parse_config;

std::string gpt2(const std::string& settings) {
  return R"({"model_type": "gpt2", )" + settings + '}';
}
std::string llama(const std::string& settings) {
  return R"({"model_type": "llama", )" + settings + '}';
}

TEST_CASE("config.json gives each family's sizes, and its own text gives them back") {
  const Config small = parse_config(gpt2(
      R"("n_embd": 48, "n_head": 3, "num_hidden_layers": 5, "n_inner": 7, "resid_pdrop": 0.1)"));
  CHECK(small == Config{.layers = 5, .heads = 3, .width = 48, .hidden = 7});
  CHECK(parse_config(models::config_json(small)) == small);

  const std::string sizes = R"("hidden_size": 64, "intermediate_size": 96, "head_dim": 32,
      "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 3, "mlp_bias": true,
      "max_position_embeddings": 99, "vocab_size": 11, "tie_word_embeddings": true, )";
  const std::string scaling = R"("factor": 32.0, "low_freq_factor": 2, "high_freq_factor": 8.0,
      "original_max_position_embeddings": 50)";
  const Config old = parse_config(llama(
      sizes + R"("rope_theta": 500000, "rope_scaling": {"type": "llama3", )" + scaling + '}'));
  CHECK(old == Config{models::Family::llama, 11, 99, 3, 8, 64, 96, 1e-6, true, 2, 32, false, true,
                      nn::RotaryOptions{500000, 32, 50, 2, 8}});
  CHECK(parse_config(llama(sizes + R"("rope_scaling": null, "rope_parameters":
      {"rope_theta": 5e5, "rope_type": "llama3", )" +
                           scaling + '}')) == old);
  CHECK(parse_config(models::config_json(old)) == old);
}

TEST_CASE("a folder's config.json is read as Windows saves it, with its special tokens") {
  const Scratch scratch;
  const std::string folder = scratch.path("");
  CHECK_THROWS_WITH(models::read_config(folder), Mentions("config.json"));
  scratch.write("config.json", "\xEF\xBB\xBF" + gpt2("\r\n\"n_layer\": 2,\r\n\"bos_token_id\": 4, "
                                                     "\"eos_token_id\": 5\r\n"));
  CHECK(models::read_config(folder) == Config{.layers = 2});
  CHECK(models::read_special_tokens(folder) == models::SpecialTokens{4, {5}});
  scratch.write("generation_config.json", R"({"eos_token_id": [5, 6]})");
  CHECK(models::read_special_tokens(scratch.path("config.json")) ==
        models::SpecialTokens{4, {5, 6}});
}

TEST_CASE("a setting that would change the arithmetic is refused by name") {
  const auto [text, answer] = GENERATE(table<std::string, std::string>({
      {R"({"model_type": "bert"})", R"('model_type' is "bert")"},
      {R"({"n_embd": 64})", "'model_type' is missing"},
      {gpt2(R"("activation_function": "gelu")"), "'activation_function'"},
      {gpt2(R"("scale_attn_by_inverse_layer_idx": true)"), "'scale_attn_by_inverse_layer_idx'"},
      {gpt2(R"("n_head": 0)"), "'n_head' should be at least 1"},
      {gpt2(R"("n_layer": null)"), "'n_layer' should be a whole number"},
      {gpt2(R"("n_embd": "768")"), "'n_embd' should be a whole number"},
      {llama(R"("hidden_act": "relu")"), "'hidden_act'"},
      {llama(R"("rms_norm_eps": -1)"), "'rms_norm_eps'"},
      {llama(R"("rope_scaling": {"type": "yarn", "factor": 4})"), "yarn"},
      {llama(R"("rope_scaling": {"factor": 4})"), "'factor'"},
      {llama(R"("rope_parameters": {"partial_rotary_factor": 0.5})"), "'partial_rotary_factor'"},
      {llama(R"("quantization_config": {"bits": 4})"), "'quantization_config'"},
  }));
  CHECK_THROWS_WITH(parse_config(text), Mentions(answer));
}

}  // namespace
}  // namespace tessera::test
