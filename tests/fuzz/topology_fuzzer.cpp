#include "strategies/topology.h"
#include "tests/fuzz/fuzz.h"

namespace tessera {

void fuzz::read(std::string_view input) {
  const std::string printed = to_json(parse_topology(input));
  law("a topology is read as it prints",
      [&] { return to_json(parse_topology(printed)) == printed; });
}

}  // namespace tessera
