#pragma once

#include <tessera/call_site.h>

#include <functional>
#include <string>
#include <vector>

#include "strategies/rule.h"

namespace tessera {

// Checks the arguments, declares the results and says how the op may be split. Its errors need not
// name the op. It may depend on a `Scalar`'s kind, and on its value only where that is not
// ordinary.
using RuleFunction = std::function<void(const Arguments& args, Rule& rule)>;

// The half of an op that planning needs. `src/ops/<family>` holds the other.
struct Declaration {
  Schema schema;
  // The name of the file that declares it.
  std::string family;
  // What happens under sharding, in a sentence or two for `tessera ops` and the manual. Empty for
  // an op that only other ops call.
  std::string sharding;
  // Null for an op that is composed of others.
  RuleFunction rule;

  // The rule for these arguments.
  Rule apply(const Arguments& args, std::vector<Spec> inputs) const;
};

// Called while the library loads: `const bool declared = [] { declare(...); ...; return true; }();`
void declare(std::string_view schema, std::string_view sharding, RuleFunction rule,
             CallSite site = CallSite::here());

// Throws, naming the nearest op, if there is none.
const Declaration& find_declaration(std::string_view name);

// In order of name.
std::vector<const Declaration*> all_declarations();

}  // namespace tessera
