#include "src/layout/spelling.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>

namespace tessera {
namespace {

// Insertions, deletions and replacements that turn one word into the other, ignoring case.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const unsigned char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 0; j < b.size(); ++j) {
      const bool differs = std::tolower(letter) != std::tolower(static_cast<unsigned char>(b[j]));
      const std::size_t best = std::min({row[j] + 1, row[j + 1] + 1, diagonal + differs});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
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
  return fmt::format("expected one of {}", fmt::join(valid, ", "));
}

}  // namespace tessera
