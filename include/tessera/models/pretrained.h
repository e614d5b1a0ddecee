#pragma once

#include <tessera/io/tokenizer.h>
#include <tessera/models/language_model.h>

/// Models in folders as Hugging Face publishes them: `config.json`, weights in safetensors, and a
/// tokenizer.
namespace tessera::models {

/// Reads a `config.json`, or the one in a folder, of the `model_type` `gpt2` or `llama`. What it
/// leaves out has the default of `transformers`. A setting that would change the arithmetic and is
/// not implemented is refused by name. Dropout is left to `ModelOptions`.
Config read_config(const std::string& path);

/// The same from the file's text.
Config parse_config(std::string_view json);

/// The tokens that start and end a text.
struct SpecialTokens {
  std::optional<Token> begin = {};
  std::vector<Token> ends = {};

  bool operator==(const SpecialTokens&) const = default;
};

/// From a `config.json` or its folder. A `generation_config.json` beside it has the last word.
SpecialTokens read_special_tokens(const std::string& path);

/// The text of a `config.json`, with one setting on each line. `config` is that of a model.
std::string config_json(const Config& config, const SpecialTokens& special = {}, DType dtype = f32);

/// Overwrites the model's parameters with the folder's weights, of which each rank reads only its
/// own slices. Throws before anything changes if one is missing, misshapen or left over, or if
/// two that the model ties differ.
void load_weights(const LanguageModel& model, const std::string& folder);

/// The model in `folder`, on `mesh`.
LanguageModel load_pretrained(const std::string& folder, const Mesh& mesh,
                              ModelOptions options = {});

struct ExportOptions {
  std::optional<Tokenizer> tokenizer = {};
  SpecialTokens special = {};
  /// By default that of the parameters.
  std::optional<DType> dtype = {};
};

/// Throws if `export_pretrained` could not write there, or would leave an indexed model's files
/// beside its own. It writes nothing, so call it before the work whose result is to be exported.
void check_exportable(const std::string& folder);

/// Writes a folder that `transformers` and `load_pretrained` read, making it if need be. All ranks
/// of the model call it, and each writes only its own slices. Each file appears whole or not at
/// all, the weights first.
void export_pretrained(const LanguageModel& model, const std::string& folder,
                       const ExportOptions& options = {});

}  // namespace tessera::models
