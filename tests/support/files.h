#pragma once

#include <cstdlib>
#include <string>

#include "src/io/file.h"

namespace tessera::test {

// A folder of this process's own, which is removed with all that is in it.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  std::string path(std::string_view name) const { return folder_ + '/' + std::string(name); }
  // Returns the path.
  std::string write(std::string_view name, std::string_view bytes) const;
  std::string read(std::string_view name) const { return File(path(name), "rb").read_rest(); }

 private:
  std::string folder_;
};

}  // namespace tessera::test
