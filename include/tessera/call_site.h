#pragma once

#include <tessera/text.h>

#include <string>
#include <string_view>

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

/// The user's call that a thread is serving.
struct Caller {
  std::string_view op;
  CallSite site;
  /// Whether it is the op's gradient that runs.
  bool is_backward = false;
};

/// The outermost call that this thread is in. Outside any, its `op` is empty.
const Caller& current_caller();

/// `softmax at train.cpp:42 in block3/attention`.
std::string to_string(const Caller& caller);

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
