#include "src/layout/json.h"
#include "tests/fuzz/fuzz.h"

namespace tessera {

void fuzz::read(std::string_view input) {
  const std::string printed = to_string(parse_json(input));
  law("JSON is read as it prints", [&] { return to_string(parse_json(printed)) == printed; });
}

}  // namespace tessera
