#pragma once

#include <tessera/call_site.h>
#include <tessera/extend/rule.h>

#include <functional>
#include <string>
#include <vector>

namespace tessera {

// The half of an op that planning needs. `src/ops/<family>` holds the other.
struct Declaration {
  Schema schema;
  // Its namespace, or without one the name of the file that declares it.
  std::string family;
  // What happens under sharding, in a sentence or two for `tessera ops` and the manual. Empty for
  // an op that only other ops call.
  std::string sharding;
  // Null for an op that is composed of others.
  RuleFunction rule;
  CallSite site;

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
