#include <tessera/io/checkpoint.h>
#include <tessera/io/npy.h>
#include <tessera/io/safetensors.h>

#include <algorithm>
#include <numeric>

#include "collectives/checks.h"
#include "src/cli/explain/text.h"
#include "src/io/checkpoint/folder.h"
#include "src/io/checkpoint/manifest.h"
#include "src/io/paths.h"

namespace tessera::cli {
namespace {

// Files hold any text, and a terminal must not obey it.
std::string shown(const std::string& text) {
  const std::string quoted = to_string(Json(text));
  return quoted.substr(1, quoted.size() - 2);
}

std::string brief(const Json& value) {
  constexpr std::size_t kLongest = 60;
  std::string text = to_string(value);
  if (text.size() <= kLongest) return text;
  std::size_t end = kLongest;
  while ((text[end] & 0xC0) == 0x80) --end;
  return text.substr(0, end) + "...";
}

std::string tensor_table(const Json& tensors, Format format) {
  if (tensors.items().empty()) return "";
  const bool has_layouts = tensors.items()[0].find("layout") != nullptr;
  Table table({"tensor", "dtype", "shape", has_layouts ? "saved as" : ""});
  for (const Json& tensor : tensors.items()) {
    table.add({shown(tensor.at("name").text()), tensor.at("dtype").text(),
               to_string(tensor.at("shape")),
               has_layouts ? shown(tensor.at("layout").text()) : ""});
  }
  return '\n' + table.render(format);
}

std::string value_table(const char* heading, const Json& values, Format format) {
  if (values.members().empty()) return "";
  Table table({heading, "value"});
  for (const Json& value : values.members()) table.add({shown(value.key()), brief(value)});
  return '\n' + table.render(format);
}

Json to_json(const StoredTensor& tensor) {
  return Json::object({{"name", tensor.name},
                       {"dtype", tensor.dtype ? to_string(*tensor.dtype) : tensor.stored_as},
                       {"stored_as", tensor.stored_as},
                       {"shape", tensor.shape}});
}

Json to_json(const io::VariableRecord& variable) {
  if (const auto* integer = std::get_if<std::int64_t>(&variable.value)) return *integer;
  if (const auto* real = std::get_if<double>(&variable.value)) return *real;
  if (const auto* text = std::get_if<std::string>(&variable.value)) return *text;
  Json list = Json::list();
  for (const Generator& each : std::get<std::vector<Generator>>(variable.value)) {
    // A seed may not fit JSON's numbers.
    list.add(Json::object({{"seed", std::to_string(each.seed)}, {"draws", each.draws}}));
  }
  return list;
}

Inspection inspect_checkpoint(const InspectOptions& options, Format format) {
  const Checkpoint checkpoint(options.path);
  const io::Manifest manifest = io::read_manifest(checkpoint.path());
  const std::string damage =
      options.skips_data ? "" : failure_of([&] { checkpoint.verify(); }).value_or("");
  const std::int64_t ranks = std::ssize(manifest.file_bytes);
  // A damaged manifest may promise more than a sum of integers holds.
  const auto bytes = static_cast<std::int64_t>(std::min(
      0x1p62, std::accumulate(manifest.file_bytes.begin(), manifest.file_bytes.end(), 0.0)));

  Json tensors = Json::list(), variables = Json::object(), older = Json::list();
  for (const io::TensorRecord& tensor : manifest.tensors) {
    tensors.add(Json::object({{"name", tensor.name},
                              {"dtype", to_string(tensor.dtype)},
                              {"shape", tensor.shape},
                              {"layout", tensor.layout}}));
  }
  for (const io::VariableRecord& each : manifest.variables) variables.add(each.name, to_json(each));
  std::vector<std::string> older_names;
  for (const io::ListedCheckpoint& each : io::list_checkpoints(options.path)) {
    if (each.path == checkpoint.path()) break;
    older.add(each.path);
    older_names.push_back(each.path.substr(each.path.rfind('/') + 1));
  }

  if (format == Format::json) {
    Json json = Json::object({{"kind", "checkpoint"},
                              {"path", checkpoint.path()},
                              {"format", io::kCheckpointFormat},
                              {"step", manifest.step},
                              {"ranks", ranks},
                              {"bytes", bytes},
                              {"checked", !options.skips_data},
                              {"damage", damage.empty() ? Json() : Json(damage)},
                              {"older", older},
                              {"variables", variables},
                              {"tensors", tensors}});
    return {to_string(json) + '\n', damage};
  }
  std::string text = fmt::format(
      "{}: step {}, format {}, {} in {} from {}\n", styled(checkpoint.path(), kBold, format),
      manifest.step, io::kCheckpointFormat, count_text(std::ssize(manifest.tensors), "tensor"),
      bytes_text(bytes), count_text(ranks, "rank"));
  text += tensor_table(tensors, format) + value_table("variable", variables, format) + '\n';
  if (!older_names.empty()) text += "Older, and not checked: " + listed(older_names, ", ") + '\n';
  if (options.skips_data) return {text + "The data was not checked.\n"};
  if (damage.empty()) text += styled("All checksums match.", kGreen, format) + '\n';
  return {text, damage};
}

Inspection list_file(const std::string& path, const char* kind,
                     const std::vector<StoredTensor>& entries, const Json& metadata,
                     Format format) {
  Json tensors = Json::list();
  for (const StoredTensor& entry : entries) tensors.add(to_json(entry));
  if (format == Format::json) {
    return {to_string(Json::object(
                {{"kind", kind}, {"path", path}, {"metadata", metadata}, {"tensors", tensors}})) +
            '\n'};
  }
  return {fmt::format("{}: {}, {}\n{}{}\nThe sizes match. This format has no checksums.\n",
                      styled(path, kBold, format), kind, count_text(std::ssize(entries), "tensor"),
                      tensor_table(tensors, format), value_table("metadata", metadata, format))};
}

}  // namespace

Inspection inspect(const InspectOptions& options, Format format) {
  const std::string& path = options.path;
  require(io::exists(path), "there is no file or folder '{}'", path);
  if (io::is_folder(path)) {
    const std::vector<std::string> names = io::names_in(path);
    const bool has_weights = std::any_of(names.begin(), names.end(), [](const std::string& name) {
      return name.find(".safetensors") != std::string::npos;
    });
    if (!has_weights || io::is_checkpoint(path) || !io::list_checkpoints(path).empty()) {
      return inspect_checkpoint(options, format);
    }
  }
  Json metadata = Json::object();
  if (path.ends_with(".npy")) return list_file(path, "npy", {describe_npy(path)}, metadata, format);
  const Safetensors file(path);
  for (const auto& [key, value] : file.metadata()) metadata.add(key, value);
  return list_file(path, "safetensors", file.entries(), metadata, format);
}

}  // namespace tessera::cli
