#include "src/layout/process.h"

#include <utility>

#include "src/layout/late_caller.h"

namespace tessera {
namespace {

// Read on every op, so spare it the lookup that shared libraries need by default.
[[gnu::tls_model("initial-exec")]] constinit thread_local Caller caller;
constinit thread_local const Scope* innermost_scope = nullptr;

}  // namespace

constinit Process this_process;

int rank() { return this_process.rank; }
int world_size() { return this_process.world_size; }
Device default_device() { return this_process.default_device; }

const Caller& current_caller() { return caller; }

CallerScope::CallerScope(const Caller& entered) : is_outermost_(caller.op.empty()) {
  if (is_outermost_) caller = entered;
}

CallerScope::~CallerScope() {
  if (is_outermost_) caller = {};
}

SuspendCaller::SuspendCaller() : suspended_(std::exchange(caller, {})) {}

SuspendCaller::~SuspendCaller() { caller = suspended_; }

SuspendScopes::SuspendScopes() : suspended_(std::exchange(innermost_scope, nullptr)) {}

SuspendScopes::~SuspendScopes() { innermost_scope = suspended_; }

Scope::Scope(std::string name) : name_(std::move(name)), outer_(innermost_scope) {
  innermost_scope = this;
}

Scope::~Scope() { innermost_scope = outer_; }

std::string Scope::current() {
  std::string path;
  for (const Scope* scope = innermost_scope; scope != nullptr; scope = scope->outer_) {
    path.insert(0, path.empty() ? scope->name_ : scope->name_ + '/');
  }
  return path;
}

std::string to_string(const CallSite& site) {
  if (site.file == nullptr) return "an unknown line";
  const std::string_view path = site.file;
  return fmt::format("{}:{}", path.substr(path.rfind('/') + 1), site.line);
}

std::string to_string(const Caller& who) {
  std::string text = fmt::format("{}{}", who.is_backward ? "the gradient of " : "", who.op);
  if (who.site.file != nullptr) text += fmt::format(" at {}", who.site);
  if (const std::string scope = Scope::current(); !scope.empty()) text += " in " + scope;
  return text;
}

}  // namespace tessera
