#pragma once

#include <sys/wait.h>

#include "tests/support/catch.h"
#include "tests/support/files.h"

namespace tessera::test {

struct Outcome {
  int status = 0;
  std::string out;
  std::string errors;
};

// With the programs and the scripts on the path.
inline Outcome shell(const std::string& command) {
  const Scratch scratch;
  const int status =
      std::system(fmt::format("PATH='{}':'{}/scripts':\"$PATH\"; {} >'{}' 2>'{}'", PROGRAM_FOLDER,
                              SOURCE_FOLDER, command, scratch.path("out"), scratch.path("errors"))
                      .c_str());
  return {WEXITSTATUS(status), scratch.read("out"), scratch.read("errors")};
}

}  // namespace tessera::test
