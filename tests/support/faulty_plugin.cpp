// A plugin that fails in the way that the variable FAULT names.
#include <tessera/extend/custom_op.h>
#include <tessera/extend/plugin.h>

#include <cstdlib>

namespace {

bool fail_if(std::string_view fault) {
  if (fault == std::getenv("FAULT")) tessera::define_op({.schema = "a::b(Tensr x) -> Tensor"});
  return true;
}

const bool has_started = fail_if("global");

}  // namespace

TESSERA_PLUGIN {
  fail_if("schema");
  throw 7;
}
