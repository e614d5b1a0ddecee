#pragma once

#include <tessera/call_site.h>

namespace tessera {

// Sets aside the call that this thread is in while it lives, so that work which earlier calls left
// undone can speak with their names.
class SuspendCaller {
 public:
  SuspendCaller();
  ~SuspendCaller();
  SuspendCaller(const SuspendCaller&) = delete;
  SuspendCaller& operator=(const SuspendCaller&) = delete;

 private:
  Caller suspended_;
};

// The same for this thread's `Scope`s.
class SuspendScopes {
 public:
  SuspendScopes();
  ~SuspendScopes();
  SuspendScopes(const SuspendScopes&) = delete;
  SuspendScopes& operator=(const SuspendScopes&) = delete;

 private:
  const Scope* suspended_;
};

}  // namespace tessera
