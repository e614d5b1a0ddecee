#pragma once

#include <tessera/text.h>

#include <string>

namespace tessera {

/// A line of the user's program, for errors and reports.
struct CallSite {
  const char* file = nullptr;
  int line = 0;

  /// As a default argument, the caller's line.
  static constexpr CallSite here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

/// `train.cpp:42`.
std::string to_string(const CallSite& site);

/// Names the ops that this thread calls while it lives. Nested names join with `/`.
class Scope {
 public:
  explicit Scope(std::string name);
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  /// The joined names of this thread's scopes; empty outside any.
  static std::string current();

 private:
  std::string name_;
  const Scope* outer_;
};

}  // namespace tessera

TESSERA_PRINTS_AS_TEXT(tessera::CallSite);
