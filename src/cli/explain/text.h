#pragma once

#include <tessera/extend/spec.h>

#include <string>
#include <string_view>
#include <vector>

#include "src/cli/commands.h"
#include "src/layout/json.h"

// Text for people to read.
namespace tessera::cli {

inline constexpr int kPageWidth = 100;

// `24.6 MiB`, `12.3 µs`, `1.52 GFLOP`, `3 collectives`.
std::string bytes_text(std::int64_t bytes);
std::string seconds_text(double seconds);
std::string flops_text(double flops);
std::string count_text(std::int64_t count, std::string_view noun);
// `dp, tp`, or `axis 0` for one that has no name.
std::string axes_text(const Mesh& mesh, const std::vector<int>& axes);

// The words joined; of a long list, the first few and the number of the rest.
std::string listed(std::vector<std::string> words, std::string_view separator);

// The columns that UTF-8 text takes on a terminal.
int width_of(std::string_view text);
std::string repeated(std::string_view text, int count);
std::string centred(std::string_view text, int width);
// Lines that fit the page, each indented and ended. Those that continue one get `hanging` more.
// They break at any space, or only at those that follow `break_after`.
std::string wrapped(std::string_view text, int indent = 0, int hanging = 0,
                    char break_after = '\0');

// A terminal's codes for `Format::colour`; other formats leave text as it is.
inline constexpr std::string_view kBold = "1", kDim = "2", kGreen = "1;32", kYellow = "1;33";
std::string styled(std::string_view text, std::string_view style, Format format);

class Table {
 public:
  // A heading that starts with `>` makes its column align right.
  explicit Table(std::vector<std::string> headings);

  void add(std::vector<std::string> cells, std::string_view style = {});
  std::string render(Format format) const;

 private:
  struct Row {
    std::vector<std::string> cells;
    std::string_view style;
  };

  std::vector<Row> rows_;
  std::vector<bool> aligns_right_;
};

// `{"shape":[4,6],"dtype":"f32","placements":["S0","R"]}`.
Json to_json(const TensorSpec& spec);

}  // namespace tessera::cli
