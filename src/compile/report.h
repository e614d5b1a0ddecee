#pragma once

#include <tessera/compile.h>

#include "src/compile/schedule.h"

namespace tessera::compiler {

// What one call of a compiled function did.
struct Report {
  struct Part {
    // Null if nothing had been recorded.
    std::shared_ptr<const Schedule> schedule;
    // Why it ran before the function returned; empty if it did not.
    std::string interruption;
  };

  CompileStats stats() const;
  std::string explain() const;
  // The first thing that strict mode objects to; empty if there is none.
  std::string objection() const;

  std::vector<Part> parts;
};

}  // namespace tessera::compiler
