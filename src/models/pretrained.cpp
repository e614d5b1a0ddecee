#include <tessera/factories.h>
#include <tessera/io/safetensors.h>
#include <tessera/models/pretrained.h>
#include <tessera/ops/pointwise.h>
#include <tessera/ops/reductions.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <set>

#include "src/io/file.h"
#include "src/io/paths.h"
#include "src/io/team.h"
#include "src/layout/process.h"

namespace tessera::models {
namespace {

constexpr const char* kHead = "lm_head.weight";

// What the name of everything but the head starts with, where the file has a head or might have.
std::string body_prefix(const Config& config) {
  return config.family == Family::gpt2 ? "transformer." : "model.";
}

// The published entries, with `prefix` in place of the body's. GPT-2 stores the matrices of its
// layers as `[in, out]`, and those of queries, keys and values side by side.
std::vector<SafetensorsWrite> published(const LanguageModel& model, const std::string& prefix) {
  const nn::Parameters& parameters = model.parameters();
  const bool is_gpt2 = model.config().family == Family::gpt2;
  std::vector<SafetensorsWrite> entries;
  for (std::string name : parameters.names()) {
    SafetensorsWrite entry = {.name = {}, .parts = {parameters.at(name)}};
    entry.transposed = is_gpt2 && name.starts_with("h.") && entry.parts[0].dim() == 2;
    if (nn::matches("h.*.attn.[kv]", name)) continue;
    if (nn::matches("h.*.attn.q", name)) {
      const std::size_t letter = name.rfind('.') - 1;
      for (const char other : {'k', 'v'}) {
        name[letter] = other;
        entry.parts.push_back(parameters.at(name));
      }
      name = fmt::format("{}c_attn{}", name.substr(0, letter), name.substr(letter + 1));
      entry.dim = entry.parts[0].dim() - 1;
    }
    entry.name = name == kHead
                     ? name
                     : prefix + name.substr(is_gpt2 ? 0 : body_prefix(model.config()).size());
    entries.push_back(std::move(entry));
  }
  return entries;
}

// Masks and angles, which older files hold beside the weights.
bool is_redundant(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".rotary_emb.inv_freq");
}

void add_reads(const SafetensorsWrite& entry, const StoredTensor& stored,
               std::vector<SafetensorsRead>& reads) {
  Shape shape = entry.parts[0].shape();
  if (entry.transposed) shape = {shape[1], shape[0]};
  const std::int64_t length = shape[entry.dim];
  shape[entry.dim] *= std::ssize(entry.parts);
  require(stored.shape == shape, "'{}' has the shape {}, but the model's sizes need {}",
          stored.name, stored.shape, shape);
  require(!stored.dtype || is_floating(*stored.dtype),
          "'{}' holds {}: Tessera does not implement quantized weights", stored.name,
          stored.stored_as);
  for (std::int64_t i = 0; i < std::ssize(entry.parts); ++i) {
    reads.push_back(
        {stored.name, entry.parts[i], Range{entry.dim, i * length, length}, entry.transposed});
  }
}

bool is_token_table(std::string_view name) {
  return name.ends_with("wte.weight") || name.ends_with("embed_tokens.weight");
}

// Reads some rows at a time, and each rank its own share of them.
bool equals_head(const Safetensors& file, const SafetensorsWrite& table) {
  constexpr std::int64_t kElementsAtOnce = 1 << 22;
  const Shape shape = file.at(table.name).shape;
  if (file.at(kHead).shape != shape) return false;
  const std::int64_t most_rows = std::max<std::int64_t>(kElementsAtOnce / shape[1], 1);
  for (std::int64_t start = 0; start < shape[0]; start += most_rows) {
    const Range rows = {0, start, std::min(most_rows, shape[0] - start)};
    const Tensor own = zeros({rows.length, shape[1]}, table.parts[0].layout());
    const Tensor heads = zeros_like(own);
    file.read({{table.name, own, rows}, {kHead, heads, rows}});
    if (any(own != heads).item<bool>()) return false;
  }
  return true;
}

}  // namespace

void load_weights(const LanguageModel& model, const std::string& folder) {
  const Safetensors file(folder);
  const std::string prefix = body_prefix(model.config());
  const bool has_prefix =
      std::any_of(file.entries().begin(), file.entries().end(),
                  [&](const StoredTensor& stored) { return stored.name.starts_with(prefix); });
  std::vector<SafetensorsRead> reads;
  at_place(fmt::format("the weights in '{}' do not fit the model", folder), [&] {
    std::set<std::string> used;
    for (const SafetensorsWrite& entry : published(model, has_prefix ? prefix : "")) {
      // A file may hold a tied table under its own name, the head's, or both.
      const bool is_head_too =
          model.config().tied_head && is_token_table(entry.name) && file.find(kHead) != nullptr;
      const bool is_head_only = is_head_too && file.find(entry.name) == nullptr;
      add_reads(entry, file.at(is_head_only ? kHead : entry.name), reads);
      used.insert(entry.name);
      if (!is_head_too) continue;
      used.insert(kHead);
      require(is_head_only || equals_head(file, entry),
              "'{}' differs from '{}', but the model ties them: set \"tie_word_embeddings\" to "
              "false in config.json",
              kHead, entry.name);
    }
    for (const StoredTensor& stored : file.entries()) {
      require(used.contains(stored.name) || is_redundant(stored.name), "it has no place for '{}'",
              stored.name);
    }
  });
  file.read(reads);
}

LanguageModel load_pretrained(const std::string& folder, const Mesh& mesh, ModelOptions options) {
  options.initialize = false;
  LanguageModel model(read_config(folder), mesh, options);
  load_weights(model, folder);
  return model;
}

void check_exportable(const std::string& folder) {
  at_place(fmt::format("cannot export to '{}'", folder), [&] {
    std::string existing = io::absolute_path(folder);
    while (!io::exists(existing) && !io::is_link(existing)) existing = io::folder_of(existing);
    if (access(io::join_path(existing, ".").c_str(), W_OK) != 0) fail("{}", std::strerror(errno));
    // Some loaders would go on reading the old files.
    require(!io::exists(io::join_path(folder, "model.safetensors.index.json")),
            "it holds another model's indexed weights: remove them, or name another folder");
  });
}

void export_pretrained(const LanguageModel& model, const std::string& folder,
                       const ExportOptions& options) {
  const Config& config = model.config();
  const DType dtype = options.dtype.value_or(model.parameters().tensors().front().dtype());
  require(is_floating(dtype), "export_pretrained: weights cannot be {}", dtype);
  const bool is_bare = config.family == Family::gpt2 && config.tied_head;
  std::vector<SafetensorsWrite> entries = published(model, is_bare ? "" : body_prefix(config));
  for (SafetensorsWrite& entry : entries) entry.dtype = dtype;
  if (this_process.dry_run) return;

  const io::Team team = io::Team::of(model.parameters().tensors());
  team.together([&] {
    if (!team.leads()) return;
    check_exportable(folder);
    io::make_folder(folder);
  });
  write_safetensors(folder + "/model.safetensors", entries);
  team.together([&] {
    if (!team.leads()) return;
    replace_file(folder + "/config.json", config_json(config, options.special, dtype));
    std::filesystem::remove(folder + "/generation_config.json");  // It would overrule that.
    if (options.tokenizer) options.tokenizer->save(folder);
  });
}

}  // namespace tessera::models
