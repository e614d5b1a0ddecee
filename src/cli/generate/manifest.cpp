#include "src/cli/generate/manifest.h"

#include <tessera/extend/custom_op.h>

#include "src/io/file.h"
#include "src/layout/process.h"

namespace tessera::cli {
namespace {

std::string_view without_comment(std::string_view line) {
  bool is_quoted = false;
  std::size_t end = 0;
  for (; end < line.size() && (is_quoted || line[end] != '#'); ++end) is_quoted ^= line[end] == '"';
  line = line.substr(0, end);
  line = line.substr(0, line.find_last_not_of(" \t") + 1);
  return line.substr(std::min(line.find_first_not_of(" \t"), line.size()));
}

// The registry is the judge of what may be defined, duplicates included.
Schema define_placeholder(const std::string& text, CallSite site) {
  Schema schema = parse_schema(text);
  OpDefinition definition{.schema = text, .shapes = [](const Arguments&, Rule&) {}};
  if (schema.is_view()) {
    definition.view = [](const Arguments&, const ViewCall&) { return std::optional<Array>(); };
  }
  const CallerScope speaks_for_itself({"generate", site});
  define_op(std::move(definition), site);
  return schema;
}

}  // namespace

std::vector<ManifestEntry> read_manifest(const std::string& path) {
  std::vector<ManifestEntry> entries;
  const std::vector<TextLine> lines = read_lines(path);
  for (std::size_t next = 0; next < lines.size();) {
    const TextLine& first = lines[next++];
    std::string text(without_comment(first.text));
    if (text.empty()) continue;
    while (next < lines.size() && (text.back() == ',' || text.back() == '(')) {
      const std::string_view more = without_comment(lines[next++].text);
      if (!more.empty()) text += (text.back() == ',' ? " " : "") + std::string(more);
    }
    at_place(fmt::format("{}:{}", path, first.number), [&] {
      entries.push_back({define_placeholder(text, {path.c_str(), first.number}), first.number});
    });
  }
  require(!entries.empty(), "'{}' declares no op", path);
  return entries;
}

}  // namespace tessera::cli
