#include "src/layout/scanner.h"

#include <tessera/error.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

#include "src/layout/spelling.h"

namespace tessera {
namespace {

// Room for the cut points of the largest mesh.
constexpr std::size_t kLongestText = std::size_t{16} << 20;
constexpr std::size_t kContext = 60;

bool is_letter(char c) { return std::isalpha(static_cast<unsigned char>(c)) != 0 || c == '_'; }
bool is_digit(char c) { return c >= '0' && c <= '9'; }

}  // namespace

Scanner::Scanner(std::string_view what, std::string_view text) : what_(what), text_(text) {
  require(text.size() <= kLongestText, "bad {}: {} bytes of text, and the limit is {}", what,
          text.size(), kLongestText);
}

void Scanner::start_token() {
  position_ = std::min(text_.find_first_not_of(" \t\r\n", position_), text_.size());
  token_start_ = position_;
}

bool Scanner::at_end() {
  start_token();
  return position_ == text_.size();
}

bool Scanner::at_letter() { return !at_end() && is_letter(text_[position_]); }

bool Scanner::accept(std::string_view token) {
  start_token();
  if (!text_.substr(position_).starts_with(token)) return false;
  position_ += token.size();
  return true;
}

void Scanner::expect(std::string_view token) {
  if (!accept(token)) refuse(fmt::format("expected '{}'", token));
}

void Scanner::expect_end() {
  if (!at_end()) refuse("expected nothing more");
}

std::string_view Scanner::word(bool with_digits) {
  if (!at_letter()) refuse("expected a name");
  while (position_ < text_.size() &&
         (is_letter(text_[position_]) || (with_digits && is_digit(text_[position_])))) {
    ++position_;
  }
  return text_.substr(token_start_, position_ - token_start_);
}

std::size_t Scanner::one_of(std::string_view kind, const std::vector<std::string>& valid,
                            bool with_digits) {
  if (!at_letter()) refuse(fmt::format("missing {}; {}", kind, suggest("", valid)));
  const std::string_view found = word(with_digits);
  const auto match = std::find(valid.begin(), valid.end(), found);
  if (match == valid.end()) {
    refuse(fmt::format("unknown {} '{:.{}}'; {}", kind, found, kContext, suggest(found, valid)));
  }
  return match - valid.begin();
}

template <class Number>
Number Scanner::number(std::string_view kind) {
  start_token();
  Number value{};
  const auto [end, error] =
      std::from_chars(text_.data() + position_, text_.data() + text_.size(), value);
  if (error == std::errc::result_out_of_range) refuse("this number is too large");
  if (error != std::errc() || std::isnan(value)) refuse(fmt::format("expected {}", kind));
  position_ = end - text_.data();
  return value;
}

std::int64_t Scanner::integer(std::int64_t lowest, std::int64_t highest) {
  const auto value = number<std::int64_t>("a whole number");
  if (value < lowest) refuse(fmt::format("expected at least {}, got {}", lowest, value));
  if (value > highest) refuse(fmt::format("expected at most {}, got {}", highest, value));
  return value;
}

double Scanner::real() { return number<double>("a number"); }

std::string_view Scanner::number_as_written() {
  real();
  return text_.substr(token_start_, position_ - token_start_);
}

std::string_view Scanner::until(char end) {
  const std::size_t found = text_.find(end, position_);
  if (found == std::string_view::npos) refuse(fmt::format("expected a closing {}", end));
  const std::string_view before = text_.substr(position_, found - position_);
  position_ = found + 1;
  return before;
}

void Scanner::refuse(std::string_view problem) const {
  const std::size_t first = token_start_ - std::min(token_start_, kContext);
  fail("bad {}: {}\n  {}\n  {:>{}}", what_, problem, text_.substr(first, 2 * kContext), '^',
       token_start_ - first + 1);
}

}  // namespace tessera
