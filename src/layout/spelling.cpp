#include "src/layout/spelling.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>

namespace tessera {
namespace {

bool same_letter(unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); }

// Insertions, deletions, replacements and swaps of neighbours that turn one word into the other.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<std::size_t> last = row;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const std::vector<std::size_t> before_last = std::exchange(last, row);
    row[0] = i + 1;
    for (std::size_t j = 0; j < b.size(); ++j) {
      row[j + 1] = std::min({row[j] + 1, last[j + 1] + 1, last[j] + !same_letter(a[i], b[j])});
      if (i > 0 && j > 0 && same_letter(a[i], b[j - 1]) && same_letter(a[i - 1], b[j])) {
        row[j + 1] = std::min(row[j + 1], before_last[j - 1] + 1);
      }
    }
  }
  return row.back();
}

// As `f32` does `float32`, and `S` does `Shard`.
bool abbreviates(std::string_view brief, std::string_view word) {
  if (brief.empty() || word.empty() || !same_letter(brief[0], word[0])) return false;
  for (const char letter : word) {
    if (!brief.empty() && same_letter(brief[0], letter)) brief.remove_prefix(1);
  }
  return brief.empty();
}

}  // namespace

std::string suggest(std::string_view word, const std::vector<std::string>& valid) {
  constexpr std::size_t kMostListed = 16;
  constexpr std::size_t kLongestCompared = 64;
  if (valid.empty()) return "there are none";
  word = word.substr(0, kLongestCompared);
  const std::string& nearest =
      *std::min_element(valid.begin(), valid.end(), [&](const auto& a, const auto& b) {
        return edit_distance(word, a) < edit_distance(word, b);
      });
  const bool is_near = 2 * edit_distance(word, nearest) <= std::max(word.size(), nearest.size());
  if (is_near || valid.size() > kMostListed) return fmt::format("did you mean '{}'?", nearest);
  for (const std::string& brief : valid) {
    if (abbreviates(brief, word)) return fmt::format("did you mean '{}'?", brief);
  }
  return fmt::format("expected one of {}", fmt::join(valid, ", "));
}

}  // namespace tessera
