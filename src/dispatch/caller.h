#pragma once

#include <tessera/error.h>

#include "src/layout/process.h"

namespace tessera {

// Throws `error` again as `op: message (file:line)`.
[[noreturn]] void rethrow_from(const Caller& caller, const Error& error);

// Runs `body` on behalf of a public call, whose name and line its errors and collectives carry.
template <class Function>
decltype(auto) on_behalf_of(const Caller& caller, const Function& body) {
  const CallerScope scope(caller);
  try {
    return body();
  } catch (const Error& error) {
    if (scope.is_outermost()) rethrow_from(caller, error);
    throw;
  }
}

}  // namespace tessera
