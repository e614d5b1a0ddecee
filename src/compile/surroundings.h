#pragma once

#include <tessera/extend/mode.h>

#include <functional>

namespace tessera::compiler {

// What a thread's ops depend on beside their arguments: the user's modes and the `Scope`, as they
// are when this is made.
class Surroundings {
 public:
  Surroundings();

  // Whether they were those of a compiled function.
  bool is_compiled() const { return is_compiled_; }
  // Runs `body` in them, outside any compiled function. The infrastructure modes are those of now.
  void enter(const std::function<void()>& body) const;

 private:
  struct Kept {
    Mode* mode;
    std::weak_ptr<const void> lifetime;
    std::shared_ptr<Mode> stand_in;
  };

  std::vector<Kept> modes_;  // Bottom first.
  std::string scope_;
  bool is_compiled_;
};

}  // namespace tessera::compiler
