#include <tessera/models/pretrained.h>

#include <cmath>

#include "src/io/paths.h"
#include "src/io/settings.h"

namespace tessera::models {
namespace {

// A size, under each family's name for it. Llama's names serve GPT-2 too.
struct Size {
  std::int64_t Config::*member;
  const char* gpt2;
  const char* llama;
};
constexpr Size kSizes[] = {{&Config::vocab, "vocab_size", "vocab_size"},
                           {&Config::context, "n_positions", "max_position_embeddings"},
                           {&Config::layers, "n_layer", "num_hidden_layers"},
                           {&Config::heads, "n_head", "num_attention_heads"},
                           {&Config::width, "n_embd", "hidden_size"}};

constexpr Config kLlamaDefaults = {.family = Family::llama,
                                   .vocab = 32000,
                                   .context = 2048,
                                   .layers = 32,
                                   .heads = 32,
                                   .width = 4096,
                                   .hidden = 11008,
                                   .norm_eps = 1e-6,
                                   .tied_head = false};

std::string config_file(const std::string& path) {
  return io::is_folder(path) ? io::join_path(path, "config.json") : path;
}

void read_into(std::int64_t& size, const Json* setting) {
  if (setting == nullptr) return;
  size = setting->integer();
  if (size < 1) setting->refuse("at least 1");
}

void read_into(double& number, const Json* setting) {
  if (setting == nullptr) return;
  number = setting->real();
  if (!std::isfinite(number) || number <= 0) setting->refuse("a positive number");
}

void read_gpt2(const Json& file, Config& config) {
  require_setting(file, "activation_function",
                  {R"("gelu_new")", R"("gelu_pytorch_tanh")", R"("gelu_fast")"});
  require_setting(file, "scale_attn_weights", {"true"});
  require_setting(file, "scale_attn_by_inverse_layer_idx", {"false"});
  require_setting(file, "add_cross_attention", {"false"});
  read_into(config.hidden, find_setting(file, "n_inner"));
  read_into(config.norm_eps, find_setting(file, "layer_norm_epsilon"));
}

// Version 5 of `transformers` moved `rope_theta` and `rope_scaling` into `rope_parameters`.
nn::RotaryOptions read_rotary(const Json& file) {
  nn::RotaryOptions rotary;
  read_into(rotary.base, find_setting(file, "rope_theta"));
  require_setting(file, "partial_rotary_factor", {"1", "1.0"});
  require_setting(file, "rope_interleaved", {"false"});
  const Json* rope = find_setting(file, "rope_scaling");
  if (rope == nullptr || rope->members().empty()) rope = find_setting(file, "rope_parameters");
  if (rope == nullptr) return rotary;

  read_into(rotary.base, find_setting(*rope, "rope_theta"));
  require_setting(*rope, "partial_rotary_factor", {"1", "1.0"});
  const char* key = find_setting(*rope, "rope_type") != nullptr ? "rope_type" : "type";
  require_setting(*rope, key, {R"("default")", R"("linear")", R"("llama3")"});
  const Json* type = find_setting(*rope, key);
  if (type == nullptr) rope->allow_only({"rope_theta", "partial_rotary_factor", "rope_type"});
  if (type == nullptr || type->text() == "default") return rotary;
  read_into(rotary.factor, &rope->at("factor"));
  if (type->text() == "linear") return rotary;
  read_into(rotary.original_context, &rope->at("original_max_position_embeddings"));
  read_into(rotary.low_turns, &rope->at("low_freq_factor"));
  read_into(rotary.high_turns, &rope->at("high_freq_factor"));
  return rotary;
}

void read_llama(const Json& file, Config& config) {
  require_setting(file, "hidden_act", {R"("silu")", R"("swish")"});
  require_setting(file, "sliding_window", {"null"});
  read_into(config.hidden, find_setting(file, "intermediate_size"));
  read_into(config.norm_eps, find_setting(file, "rms_norm_eps"));
  read_into(config.key_heads, find_setting(file, "num_key_value_heads"));
  read_into(config.head_width, find_setting(file, "head_dim"));
  config.attention_bias = flag_or(file, "attention_bias", false);
  config.mlp_bias = flag_or(file, "mlp_bias", false);
  config.rotary = read_rotary(file);
}

Config config_of(const Json& file) {
  require_setting(file, "model_type", {R"("gpt2")", R"("llama")"});
  require_setting(file, "quantization_config", {"null"});
  require_setting(file, "pruned_heads", {"{}"});
  require_setting(file, "is_causal", {"true"});
  const bool is_gpt2 = file.at("model_type").text() == "gpt2";
  Config config = is_gpt2 ? Config() : kLlamaDefaults;
  for (const Size& size : kSizes) {
    if (is_gpt2) read_into(config.*size.member, file.find(size.gpt2));
    read_into(config.*size.member, file.find(size.llama));
  }
  config.tied_head = flag_or(file, "tie_word_embeddings", config.tied_head);
  is_gpt2 ? read_gpt2(file, config) : read_llama(file, config);
  return config;
}

Token token_of(const Json& id) {
  if (id.integer() != static_cast<Token>(id.integer())) id.refuse("a token's id");
  return static_cast<Token>(id.integer());
}

void read_into(SpecialTokens& special, const std::string& path) {
  const Json file = read_json_file(path);
  at_place(path, [&] {
    if (const Json* begin = find_setting(file, "bos_token_id")) special.begin = token_of(*begin);
    if (const Json* ends = find_setting(file, "eos_token_id")) {
      special.ends.clear();
      for (const Json& id : ends->is_list() ? ends->items() : std::vector{*ends}) {
        special.ends.push_back(token_of(id));
      }
    }
  });
}

// In the older spelling, which every version reads.
Json rope_scaling(const nn::RotaryOptions& rotary) {
  if (rotary.original_context > 0) {
    return Json::object({{"rope_type", "llama3"},
                         {"factor", rotary.factor},
                         {"original_max_position_embeddings", rotary.original_context},
                         {"low_freq_factor", rotary.low_turns},
                         {"high_freq_factor", rotary.high_turns}});
  }
  if (rotary.factor == 1) return {};
  return Json::object({{"rope_type", "linear"}, {"factor", rotary.factor}});
}

const char* torch_name(DType dtype) {
  if (dtype == bf16) return "bfloat16";
  if (dtype == f16) return "float16";
  return dtype == f64 ? "float64" : "float32";
}

}  // namespace

Config read_config(const std::string& path) {
  const std::string name = config_file(path);
  const Json file = read_json_file(name);
  return at_place(name, [&] { return config_of(file); });
}

Config parse_config(std::string_view json) { return config_of(parse_json(json)); }

SpecialTokens read_special_tokens(const std::string& path) {
  SpecialTokens special;
  const std::string file = config_file(path);
  const std::string beside = io::join_path(io::folder_of(file), "generation_config.json");
  read_into(special, file);
  if (io::is_file(beside)) read_into(special, beside);
  return special;
}

std::string config_json(const Config& config, const SpecialTokens& special, DType dtype) {
  const bool is_gpt2 = config.family == Family::gpt2;
  std::string text;
  const auto add = [&](std::string_view key, const Json& value) {
    text += fmt::format("{}\n  \"{}\": {}", text.empty() ? '{' : ',', key, value);
  };
  add("model_type", is_gpt2 ? "gpt2" : "llama");
  add("architectures", Json::list({is_gpt2 ? "GPT2LMHeadModel" : "LlamaForCausalLM"}));
  for (const Size& size : kSizes) add(is_gpt2 ? size.gpt2 : size.llama, config.*size.member);
  add(is_gpt2 ? "n_inner" : "intermediate_size", config.hidden);
  add(is_gpt2 ? "layer_norm_epsilon" : "rms_norm_eps", config.norm_eps);
  add(is_gpt2 ? "activation_function" : "hidden_act", is_gpt2 ? "gelu_new" : "silu");
  add("tie_word_embeddings", config.tied_head);
  if (!is_gpt2) {
    add("num_key_value_heads", config.key_heads);
    add("head_dim", config.head_width);
    add("attention_bias", config.attention_bias);
    add("mlp_bias", config.mlp_bias);
    add("rope_theta", config.rotary.base);
    add("rope_scaling", rope_scaling(config.rotary));
  }
  add("bos_token_id", special.begin ? Json(*special.begin) : Json());
  const std::vector<Json> ends(special.ends.begin(), special.ends.end());
  add("eos_token_id", ends.size() > 1 ? Json::list(ends) : ends.empty() ? Json() : ends[0]);
  add("torch_dtype", torch_name(dtype));
  return text + "\n}\n";
}

}  // namespace tessera::models
