#include "src/cuda/disk_cache.h"

#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "src/cuda/compiler.h"
#include "tests/support/catch.h"
#include "tests/support/files.h"

namespace tessera::cuda {
namespace {

namespace fs = std::filesystem;
using Code = DiskCache::Code;
using test::Mentions;
using test::Scratch;

std::vector<fs::path> files_in(const std::string& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

// Whether the key's code, which must be right either way, had to be made.
bool has_to_make(const DiskCache& cache, const std::string& key) {
  Code code(1000, key.back());
  bool is_made = false;
  CHECK(cache.find_or_make(key, [&] {
    is_made = true;
    return code;
  }) == code);
  return is_made;
}

}  // namespace

TEST_CASE("a kernel is kept once for each source and architecture") {
  const Scratch scratch;
  const std::string folder = scratch.path("deep/kernels");
  const std::string source = "__global__ void set(int* a) { *a = 1; }";
  const Code code = compile(source, 90, DiskCache(folder));
  const fs::path entry = files_in(folder).at(0);
  const auto inode = [&] {
    struct stat facts = {};
    REQUIRE(stat(entry.c_str(), &facts) == 0);
    return facts.st_ino;
  };
  const auto first = inode();
  CHECK(compile(source, 90, DiskCache(folder)) == code);
  CHECK(inode() == first);
  CHECK(compile(source, 80, DiskCache(folder)) != code);
  CHECK(compile("__global__ void set(int* a) { *a = 2; }", 90, DiskCache(folder)) != code);
  CHECK(files_in(folder).size() == 3);
  CHECK(fs::status(folder).permissions() == fs::perms::owner_all);
}

TEST_CASE("a damaged entry is made again") {
  const Scratch scratch;
  const DiskCache cache(scratch.path("kernels"));
  CHECK(has_to_make(cache, "a"));
  const fs::path entry = files_in(scratch.path("kernels")).at(0);
  for (const int position : {0, 18, 500}) {
    std::fstream(entry, std::ios::in | std::ios::out).seekp(position).put('!');
    CHECK(has_to_make(cache, "a"));
    fs::resize_file(entry, position);
    CHECK(has_to_make(cache, "a"));
    CHECK_FALSE(has_to_make(cache, "a"));
  }
}

TEST_CASE("a full cache drops what was used least recently, and only its own files") {
  const Scratch scratch;
  const DiskCache cache(scratch.path(""), 2500);
  const std::string other = scratch.write("notes", std::string(5000, 'x'));
  const auto age = [&] {
    for (const fs::path& file : files_in(scratch.path("")))
      fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
  };
  for (const char* key : {"a", "b", "a", "c"}) {
    has_to_make(cache, key);
    age();
  }
  CHECK(fs::exists(other));
  CHECK_FALSE(has_to_make(cache, "a"));
  CHECK_FALSE(has_to_make(cache, "c"));
  CHECK(has_to_make(cache, "b"));
}

TEST_CASE("processes that fill and empty one cache at once all get the right code") {
  const Scratch scratch;
  std::vector<pid_t> children;
  for (int child = 0; child < 4; ++child) {
    if (children.emplace_back(fork()) != 0) continue;
    const DiskCache cache(scratch.path("kernels"), 300'000);
    for (int turn = 0; turn < 200; ++turn) {
      const char letter = static_cast<char>('a' + turn % 5);
      const auto make = [&] { return Code(100'000, letter); };
      if (cache.find_or_make({letter}, make) != make()) _exit(1);
    }
    _exit(0);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(status == 0);
  }
  CHECK(files_in(scratch.path("kernels")).size() <= 2);
}

TEST_CASE("the cache lies where the environment says, and never where others can write") {
  const Scratch scratch;
  const auto keeps = [] {
    has_to_make(DiskCache::from_environment(), "a");
    return !has_to_make(DiskCache::from_environment(), "a");
  };
  const std::string folder = scratch.path("tessera/kernels");
  setenv("XDG_CACHE_HOME", scratch.path("").c_str(), 1);
  unsetenv("TESSERA_KERNEL_CACHE");
  CHECK(keeps());
  fs::permissions(folder, fs::perms::others_write, fs::perm_options::add);
  CHECK_FALSE(keeps());
  setenv("TESSERA_KERNEL_CACHE", folder.c_str(), 1);
  CHECK_THROWS_WITH(keeps(), Mentions("other users can write to it"));
  setenv("TESSERA_KERNEL_CACHE", scratch.write("file", "").c_str(), 1);
  CHECK_THROWS_WITH(keeps(), Mentions("it is not a folder"));
  setenv("TESSERA_KERNEL_CACHE", scratch.path("own").c_str(), 1);
  CHECK(keeps());
  setenv("TESSERA_KERNEL_CACHE", "off", 1);
  CHECK_FALSE(keeps());
}

}  // namespace tessera::cuda
