#include <tessera/extend/arguments.h>

#include "tests/fuzz/fuzz.h"

namespace tessera {

void fuzz::read(std::string_view input) {
  const Schema schema = parse_schema(input);
  for (const Return& result : schema.returns) {
    law("a result is stored only in a parameter that is written to", [&] {
      return result.written_to < 0 || schema.parameters.at(result.written_to).is_written;
    });
  }
  for (const Parameter& parameter : schema.parameters) {
    if (!parameter.default_value) continue;
    law("a call may leave out a parameter that has a default", [&] {
      Schema alone;
      alone.parameters = {Parameter{.name = "input"}, parameter};
      Arguments arguments(alone);
      arguments.add_tensors(1);
      arguments.add_defaults();
      arguments.check();
      return arguments.is_complete();
    });
  }
}

}  // namespace tessera
