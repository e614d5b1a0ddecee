#include "src/io/checkpoint/manifest.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "src/io/checksum.h"
#include "src/io/file.h"
#include "src/io/paths.h"

namespace tessera::io {
namespace {

using Numbers = std::vector<std::int64_t>;

constexpr std::string_view kMagic = "tessera checkpoint ";
constexpr std::int64_t kLongestManifest = 100'000'000;
constexpr std::int64_t kLargestFile = std::int64_t{1} << 60;
constexpr std::int64_t kPieceAlignment = 8;

std::string format_and_space() { return fmt::format("{}{} ", kMagic, kCheckpointFormat); }

// Long lists are texts, which take a twentieth of the memory that JSON's values would.
template <class List>
std::string spaced(const List& numbers) {
  return fmt::format("{}", fmt::join(numbers, " "));
}

template <class Number>
std::vector<Number> numbers_in(const Json& json) {
  std::vector<Number> numbers;
  const std::string& text = json.text();
  for (const char *next = text.data(), *end = next + text.size(); next < end; ++next) {
    const std::from_chars_result result = std::from_chars(next, end, numbers.emplace_back());
    next = result.ptr;
    if (result.ec != std::errc() || (next < end && *next != ' ')) {
      json.refuse("numbers with a space between them");
    }
  }
  return numbers;
}

template <class Number>
Number only_number_in(const Json& json) {
  const std::vector<Number> numbers = numbers_in<Number>(json);
  if (numbers.size() != 1) json.refuse("one number");
  return numbers[0];
}

Json to_json(const TensorRecord& tensor) {
  Json cuts = Json::list();
  for (const Numbers& points : tensor.grid.cuts) cuts.add(spaced(points));
  return Json::object({{"name", tensor.name},
                       {"dtype", to_string(tensor.dtype)},
                       {"shape", tensor.shape},
                       {"layout", tensor.layout},
                       {"cuts", cuts},
                       {"ranks", spaced(tensor.grid.writers)}});
}

TensorRecord read_tensor(const Json& json, std::int64_t ranks) {
  const Spec spec =
      make_spec(json.at("shape").integers(), parse_dtype(json.at("dtype").text()), {});
  Grid grid{{}, numbers_in<std::int64_t>(json.at("ranks"))};
  const std::vector<Json>& cuts = json.at("cuts").items();
  if (std::ssize(cuts) != spec->rank()) json.at("cuts").refuse("one text for each dimension");
  std::int64_t pieces = 1;
  for (int dim = 0; dim < spec->rank(); ++dim) {
    const Numbers& points = grid.cuts.emplace_back(numbers_in<std::int64_t>(cuts[dim]));
    if (points.empty() || points[0] != 0 || points.back() != spec->shape[dim] ||
        std::adjacent_find(points.begin(), points.end(), std::greater_equal<>()) != points.end()) {
      cuts[dim].refuse(fmt::format("rising from 0 to {}", spec->shape[dim]));
    }
    pieces *= std::ssize(points) - 1;
  }
  if (std::ssize(grid.writers) != pieces ||
      std::any_of(grid.writers.begin(), grid.writers.end(),
                  [&](std::int64_t writer) { return writer < 0 || writer >= ranks; })) {
    json.at("ranks").refuse(fmt::format("{} ranks below {}", pieces, ranks));
  }
  return {json.at("name").text(), spec->shape, spec->dtype, json.at("layout").text(),
          std::move(grid)};
}

Json to_json(const VariableRecord& variable) {
  Json json = Json::object({{"name", variable.name}});
  const char* kind = kind_of_value(variable.value.index());
  if (const auto* integer = std::get_if<std::int64_t>(&variable.value)) {
    json.add(kind, *integer);
  } else if (const auto* real = std::get_if<double>(&variable.value)) {
    json.add(kind, fmt::format("{}", *real));
  } else if (const auto* text = std::get_if<std::string>(&variable.value)) {
    if (is_utf8(*text)) {
      json.add(kind, *text);
    } else {
      json.add("bytes", spaced(std::vector<std::uint8_t>(text->begin(), text->end())));
    }
  } else {
    std::vector<std::uint64_t> numbers;
    for (const Generator& each : std::get<std::vector<Generator>>(variable.value)) {
      numbers.insert(numbers.end(), {each.seed, each.draws});
    }
    json.add(kind, spaced(numbers));
  }
  return json;
}

VariableRecord read_variable(const Json& json, std::size_t ranks) {
  const std::string& name = json.at("name").text();
  if (const Json* integer = json.find("integer")) return {name, integer->integer()};
  if (const Json* real = json.find("real")) return {name, only_number_in<double>(*real)};
  if (const Json* text = json.find("text")) return {name, text->text()};
  if (const Json* given = json.find("bytes")) {
    const std::vector<std::uint8_t> bytes = numbers_in<std::uint8_t>(*given);
    return {name, std::string(bytes.begin(), bytes.end())};
  }
  const std::vector<std::uint64_t> numbers = numbers_in<std::uint64_t>(json.at("generator"));
  if (numbers.size() != 2 && numbers.size() != 2 * ranks) {
    json.at("generator").refuse("a seed and a count, once or for each rank");
  }
  std::vector<Generator> generators;
  for (std::size_t i = 0; i < numbers.size(); i += 2) {
    generators.push_back({numbers[i], numbers[i + 1]});
  }
  return {name, std::move(generators)};
}

// The JSON, if the first line vouches for it.
std::string_view unsealed(std::string_view text) {
  require(text.starts_with(kMagic), "it does not start with '{}'", kMagic);
  int format = 0;
  std::from_chars(text.data() + kMagic.size(), text.data() + text.size(), format);
  require(format <= kCheckpointFormat,
          "it has format {}, and this Tessera reads format {}: load it with a newer one", format,
          kCheckpointFormat);
  const std::string_view json = text.substr(text.find('\n') + 1);
  require(text == sealed(json), "it is damaged or cut short, and does not match its checksum");
  return json;
}

}  // namespace

const char* kind_of_value(std::size_t index) {
  constexpr const char* kKinds[] = {"integer", "real", "text", "generator"};
  return kKinds[index];
}

void Manifest::add(TensorRecord tensor) {
  for (std::size_t i = 0; i < tensor.grid.writers.size(); ++i) {
    std::int64_t& end = file_bytes[tensor.grid.writers[i]];
    tensor.offsets.push_back(end);
    end += tensor.grid.piece(i).shape.numel() * size_of(tensor.dtype);
    end = (end + kPieceAlignment - 1) / kPieceAlignment * kPieceAlignment;
    require(end <= kLargestFile, "a rank's file would have more than 2^60 bytes");
  }
  tensors.push_back(std::move(tensor));
}

std::string sealed(std::string_view json) {
  return fmt::format("{}{:016x}\n{}", format_and_space(), checksum(json.data(), json.size()), json);
}

std::string to_string(const Manifest& manifest) {
  const auto on_lines = [](const auto& items) {
    std::string text;
    for (const auto& item : items) text += (text.empty() ? "\n" : ",\n") + to_string(to_json(item));
    return text;
  };
  std::string text = sealed(fmt::format(
      "{{\"step\":{},\"id\":\"{}\",\"ranks\":{},\n\"variables\":[{}],\n\"tensors\":[{}]}}\n",
      manifest.step, manifest.id, manifest.file_bytes.size(), on_lines(manifest.variables),
      on_lines(manifest.tensors)));
  require(std::ssize(text) <= kLongestManifest,
          "its manifest would take {} bytes, and the limit is {}: keep large data in tensors",
          text.size(), kLongestManifest);
  return text;
}

Manifest parse_manifest(std::string_view text) {
  const Json json = parse_json(unsealed(text));
  const std::int64_t ranks = json.at("ranks").integer();
  if (ranks < 1 || ranks > kMaxRanks) json.at("ranks").refuse(fmt::format("1 to {}", kMaxRanks));
  Manifest manifest(json.at("step").integer(), static_cast<int>(ranks));
  if (manifest.step < 0) json.at("step").refuse("at least 0");
  manifest.id = only_number_in<std::uint64_t>(json.at("id"));
  std::set<std::string_view> names;
  const auto for_each_in = [&](std::string_view list, const auto& read) {
    for (const Json& item : json.at(list).items()) {
      const std::string& name = item.at("name").text();
      require(names.insert(name).second, "the name '{:.200}' is repeated", name);
      at_place(fmt::format("'{:.200}'", name), [&] { read(item); });
    }
  };
  for_each_in("variables",
              [&](const Json& item) { manifest.variables.push_back(read_variable(item, ranks)); });
  for_each_in("tensors", [&](const Json& item) { manifest.add(read_tensor(item, ranks)); });
  return manifest;
}

Manifest read_manifest(const std::string& folder) {
  File file = File::regular(join_path(folder, kManifestName));
  return at_place(fmt::format("cannot use '{}'", file.path()), [&] {
    require(file.size() <= kLongestManifest, "it has {} bytes, and the limit is {}", file.size(),
            kLongestManifest);
    return parse_manifest(file.read_rest());
  });
}

bool has_manifest(const std::string& folder) {
  const std::string path = join_path(folder, kManifestName);
  if (!is_file(path)) return false;
  const File file(path, "rbe");
  std::string start(std::min<std::size_t>(file.size(), format_and_space().size()), ' ');
  file.read_at(0, start.data(), std::ssize(start));
  return start == format_and_space();
}

}  // namespace tessera::io
