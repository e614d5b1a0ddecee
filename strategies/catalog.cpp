#include "strategies/catalog.h"

#include <map>

#include "src/layout/spelling.h"

namespace tessera {
namespace {

std::map<std::string, Declaration, std::less<>>& catalog() {
  static auto& declarations = *new std::map<std::string, Declaration, std::less<>>;
  return declarations;
}

}  // namespace

Rule Declaration::apply(const Arguments& args, std::vector<Spec> inputs) const {
  args.check();
  int expected = 0;
  for (const Parameter& parameter : schema.parameters) {
    if (args.operand(parameter.name) >= 0) expected += args.operands(parameter.name).count;
  }
  require(std::ssize(inputs) == expected, "its arguments name {} tensors, but the call has {}",
          expected, inputs.size());
  Rule result(args, std::move(inputs));
  rule(args, result);
  result.check();
  return result;
}

void declare(std::string_view schema, std::string_view sharding, RuleFunction rule, CallSite site) {
  std::string_view family = site.file;
  family.remove_prefix(family.rfind('/') + 1);
  Declaration declaration{parse_schema(schema), std::string(family.substr(0, family.find('.'))),
                          std::string(sharding), std::move(rule), site};
  const std::string name = declaration.schema.name;
  if (const std::size_t end = name.find("::"); end != std::string::npos)
    declaration.family = name.substr(0, end);
  const auto [entry, is_new] = catalog().emplace(name, std::move(declaration));
  require(is_new, "op '{}' is declared at {}, and again at {}", name, entry->second.site, site);
}

const Declaration& find_declaration(std::string_view name) {
  if (const auto found = catalog().find(name); found != catalog().end()) return found->second;
  std::vector<std::string> names;
  for (const auto& [known, declaration] : catalog()) {
    if (!declaration.sharding.empty()) names.push_back(known);
  }
  fail("unknown op '{}'; {}", name, suggest(name, names));
}

std::vector<const Declaration*> all_declarations() {
  std::vector<const Declaration*> declarations;
  for (const auto& [name, declaration] : catalog()) declarations.push_back(&declaration);
  return declarations;
}

}  // namespace tessera
