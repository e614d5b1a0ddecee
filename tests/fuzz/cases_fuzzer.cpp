// The input is a file for `tessera verify`. Its cases are read, and not run.
#include <algorithm>

#include "src/cli/verify/case_file.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/files.h"

namespace tessera {
namespace {

// A case may rightly ask for a random tensor that takes seconds to draw.
bool asks_for_much(const Json& json) {
  constexpr std::int64_t kMuch = 1 << 12;
  if (json.is_text() && json.text().find('[') != std::string::npos) {
    return parse_spec(Mesh::imagined({{"0", 1}}), json.text())->numel() > kMuch;
  }
  if (json.is_list() && json.key() == "shape") {
    return make_spec(json.integers(), f32, {})->numel() > kMuch;
  }
  if (!json.is_list() && !json.is_object()) return false;
  const std::vector<Json>& children = json.is_list() ? json.items() : json.members();
  return std::any_of(children.begin(), children.end(), asks_for_much);
}

}  // namespace

void fuzz::read(std::string_view input) {
  static const test::Scratch scratch;
  cli::CaseFile file(scratch.write("cases.jsonl", input));
  for (const JsonLine& line : file.lines()) {
    if (!asks_for_much(line.value)) file.read(line.value);
  }
}

}  // namespace tessera
