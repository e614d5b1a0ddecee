#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <exception>
#include <set>

#include "src/cli/commands.h"
#include "src/io/file.h"

namespace tessera::cli {
namespace {

// The loader maps a file that was cut short, and dies of SIGBUS when it reads there.
void check_is_whole(const std::string& path) {
  const File file(path, "rb");
  ElfW(Ehdr) header = {};
  if (file.size() >= std::int64_t{sizeof(header)}) file.read_at(0, &header, sizeof(header));
  require(std::memcmp(header.e_ident, ELFMAG, SELFMAG) == 0, "it is not a shared library");
  const std::uint64_t end = header.e_shoff + std::uint64_t{header.e_shnum} * header.e_shentsize;
  require(end <= static_cast<std::uint64_t>(file.size()), "it is cut short: {} of {} bytes",
          file.size(), end);
}

std::string message_of_current_exception() {
  if (!std::current_exception()) return "it called std::terminate";
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "it threw something that is not a std::exception";
  }
}

// An exception cannot pass through the loader and leave it whole, so one ends the program.
void* open_library(const std::string& path) noexcept {
  static const std::string* loading = nullptr;
  loading = &path;
  const std::terminate_handler usual = std::set_terminate([] {
    fmt::print(stderr, "tessera: plugin '{}' failed while it set up its global variables: {}\n",
               *loading, message_of_current_exception());
    std::_Exit(EXIT_FAILURE);
  });
  // A bare name would be looked for on the library path.
  const std::string from_here = path.find('/') == std::string::npos ? "./" + path : path;
  // It is declared never to throw, so Clang would let an exception from a direct call pass.
  void* (*volatile const open)(const char*, int) = dlopen;
  void* library = open(from_here.c_str(), RTLD_NOW | RTLD_LOCAL);
  std::set_terminate(usual);
  return library;
}

void load(const std::string& path) {
  static std::set<void*> loaded;
  check_is_whole(path);
  void* library = open_library(path);
  if (library == nullptr) fail("{}", dlerror());
  if (!loaded.insert(library).second) return;
  void* entry = dlsym(library, "tessera_define_ops");
  require(entry != nullptr, "it has no entry point: define its ops in `TESSERA_PLUGIN {{ ... }}`");
  reinterpret_cast<void (*)()>(entry)();
}

}  // namespace

void load_plugin(const std::string& path) {
  try {
    load(path);
  } catch (...) {
    fail("plugin '{}': {}", path, message_of_current_exception());
  }
}

}  // namespace tessera::cli
