#include "tests/support/files.h"

#include <filesystem>

namespace tessera::test {

Scratch::Scratch() : folder_(std::filesystem::temp_directory_path() / "tessera-XXXXXX") {
  require(mkdtemp(folder_.data()) != nullptr, "cannot make the folder '{}'", folder_);
}

Scratch::~Scratch() { std::filesystem::remove_all(folder_); }

std::string Scratch::write(std::string_view name, std::string_view bytes) const {
  File(path(name), "wb").write(bytes);
  return path(name);
}

}  // namespace tessera::test
