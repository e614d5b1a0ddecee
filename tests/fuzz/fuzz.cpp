#include "tests/fuzz/fuzz.h"

#include <algorithm>

std::string_view tessera::fuzz::take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, std::size_t count) {
  try {
    tessera::fuzz::read({bytes, count});
  } catch (const tessera::Error&) {
    // A refusal is a right answer.
  }
  return 0;
}
