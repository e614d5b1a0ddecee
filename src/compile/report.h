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
  // The first thing that a strict function objects to which was called inside this one.
  std::string inner_objection;
};

// What strict mode has to say of an interruption, and of a schedule; there it may be nothing.
std::string objection_to(std::string_view interruption);
std::string objection_to(const Schedule& schedule, const std::function<bool(int call)>& is_strict);

}  // namespace tessera::compiler
