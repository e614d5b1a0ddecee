#pragma once

#include <tessera/run.h>

#include "src/io/team.h"
#include "tests/support/files.h"

namespace tessera::test {

// A scratch folder that all ranks share. They all make each call.
class SharedFolder {
 public:
  SharedFolder() : folder_(io::Team::job().from_leader([&] { return own_.path(""); })) {}
  ~SharedFolder() noexcept(false) { barrier(); }

  std::string path(std::string_view name = "") const { return folder_ + std::string(name); }
  std::string read(std::string_view name) const { return File(path(name), "rb").read_rest(); }

  // Runs `work` on one rank, while the others wait.
  static void once(const std::function<void()>& work) {
    barrier();
    io::Team::job().together([&] {
      if (rank() == 0) work();
    });
  }

  // Returns the path.
  std::string write(std::string_view name, std::string_view bytes) const {
    once([&] { own_.write(name, bytes); });
    return path(name);
  }

 private:
  Scratch own_;
  std::string folder_;
};

}  // namespace tessera::test
