#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

// Reads one line of notation token by token, skipping spaces. Errors point at the place.
class Scanner {
 public:
  // `what` names the text in errors: "mesh", "schema".
  Scanner(std::string_view what, std::string_view text);

  bool at_end();
  bool at_letter();
  // Consumes `token` if it comes next.
  bool accept(std::string_view token);
  void expect(std::string_view token);
  void expect_end();

  // Letters and underscores, and after the first also digits unless `with_digits` is false.
  std::string_view word(bool with_digits = true);
  // Reads a word and returns its position in `valid`.
  std::size_t one_of(std::string_view kind, const std::vector<std::string>& valid,
                     bool with_digits = true);
  std::int64_t integer(std::int64_t lowest, std::int64_t highest);
  // Also `inf` and `-inf`.
  double real();
  std::string_view number_as_written();
  // All up to the next `end`, which is consumed too.
  std::string_view until(char end);

  // Throws, pointing at the last token looked at.
  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  void start_token();
  template <class Number>
  Number number(std::string_view kind);

  std::string_view what_;
  std::string_view text_;
  std::size_t position_ = 0;
  std::size_t token_start_ = 0;
};

}  // namespace tessera
