#include "src/cli/explain/text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

namespace tessera::cli {
namespace {

// To three digits, in the largest of `units` that leaves at least 1.
std::string scaled(double value, double step, std::initializer_list<std::string_view> units) {
  const std::string_view* unit = units.begin();
  for (; value >= step - 0.5 && unit + 1 != units.end(); ++unit) value /= step;
  return value >= 99.95 ? fmt::format("{:.0f} {}", value, *unit)
                        : fmt::format("{:.3g} {}", value, *unit);
}

std::vector<std::string_view> split_at(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    parts.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

// What stays on one line: words, or the runs of them that end in `last` if that is given.
std::vector<std::string_view> words_of(std::string_view text, char last) {
  std::vector<std::string_view> runs;
  for (const std::string_view word : split_at(text, ' ')) {
    if (last == '\0' || runs.empty() || runs.back().ends_with(last)) {
      runs.push_back(word);
    } else {
      runs.back() = {runs.back().begin(), word.end()};
    }
  }
  return runs;
}

}  // namespace

std::string bytes_text(std::int64_t bytes) {
  return scaled(bytes, 1024, {"B", "KiB", "MiB", "GiB", "TiB", "PiB"});
}

std::string seconds_text(double seconds) {
  return scaled(seconds * 1e9, 1000, {"ns", "µs", "ms", "s"});
}

std::string flops_text(double flops) {
  return scaled(flops, 1000, {"FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"});
}

std::string count_text(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string axes_text(const Mesh& mesh, const std::vector<int>& axes) {
  std::vector<std::string> names;
  for (const int axis : axes) {
    const std::string& name = mesh.axes()[axis].name;
    names.push_back(std::isdigit(static_cast<unsigned char>(name[0])) != 0 ? "axis " + name : name);
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

std::string listed(std::vector<std::string> words, std::string_view separator) {
  constexpr std::size_t kMost = 6;
  if (const std::size_t count = words.size(); count > kMost) {
    words.resize(kMost / 2);
    words.push_back(fmt::format("and {} more", count - words.size()));
  }
  return fmt::format("{}", fmt::join(words, separator));
}

int width_of(std::string_view text) {
  const auto starts_a_character = [](char byte) { return (byte & 0xC0) != 0x80; };
  return static_cast<int>(std::count_if(text.begin(), text.end(), starts_a_character));
}

std::string repeated(std::string_view text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

std::string centred(std::string_view text, int width) {
  const int spare = width - width_of(text);
  return repeated(" ", spare / 2) + std::string(text) + repeated(" ", spare - spare / 2);
}

std::string wrapped(std::string_view text, int indent, int hanging, char break_after) {
  std::string result;
  for (const std::string_view paragraph : split_at(text, '\n')) {
    std::string line = repeated(" ", indent);
    std::string_view separator;
    for (const std::string_view word : words_of(paragraph, break_after)) {
      if (!separator.empty() && width_of(line) + 1 + width_of(word) > kPageWidth) {
        result += std::exchange(line, repeated(" ", indent + hanging)) + '\n';
        separator = "";
      }
      line.append(std::exchange(separator, " ")).append(word);
    }
    result += line + '\n';
  }
  return result;
}

std::string styled(std::string_view text, std::string_view style, Format format) {
  if (format != Format::colour || style.empty()) return std::string(text);
  return fmt::format("\x1b[{}m{}\x1b[0m", style, text);
}

Table::Table(std::vector<std::string> headings) {
  for (std::string& heading : headings) {
    aligns_right_.push_back(heading.starts_with('>'));
    if (aligns_right_.back()) heading.erase(0, 1);
  }
  add(std::move(headings), kDim);
}

void Table::add(std::vector<std::string> cells, std::string_view style) {
  rows_.push_back({std::move(cells), style});
}

std::string Table::render(Format format) const {
  std::vector<int> widths(aligns_right_.size());
  for (const Row& row : rows_) {
    for (std::size_t i = 0; i < row.cells.size(); ++i) {
      widths[i] = std::max(widths[i], width_of(row.cells[i]));
    }
  }
  std::string text;
  for (const Row& row : rows_) {
    std::string line;
    for (std::size_t i = 0; i < row.cells.size(); ++i) {
      const std::string padding = repeated(" ", widths[i] - width_of(row.cells[i]));
      line += "  " + (aligns_right_[i] ? padding + row.cells[i] : row.cells[i] + padding);
    }
    line.erase(line.find_last_not_of(' ') + 1);
    text += styled(line, row.style, format) + '\n';
  }
  return text;
}

Json to_json(const TensorSpec& spec) {
  Json placements = Json::list();
  const std::string layout = to_string(spec.layout);
  for (const std::string_view word : split_at(layout, ',')) placements.add(std::string(word));
  return Json::object(
      {{"shape", spec.shape}, {"dtype", to_string(spec.dtype)}, {"placements", placements}});
}

}  // namespace tessera::cli
