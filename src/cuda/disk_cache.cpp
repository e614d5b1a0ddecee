#include "src/cuda/disk_cache.h"

#include <sys/stat.h>
#include <tessera/error.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <tuple>

#include "src/layout/hash.h"

// An entry is a checksum, the key in full, and the code.
namespace tessera::cuda {
namespace {

namespace fs = std::filesystem;

// Files with other names are never removed.
constexpr std::string_view kPrefix = "tessera-kernel-";
constexpr std::size_t kDigestLength = 16;

std::string digest(std::string_view bytes) { return fmt::format("{:016x}", hash_bytes(bytes)); }

std::string labelled(const std::string& key) { return fmt::format("\n{}\n{}", key.size(), key); }

std::string read_if_there(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

DiskCache::DiskCache(std::string folder, std::int64_t most_bytes)
    : folder_(std::move(folder)), most_bytes_(most_bytes) {
  const auto check = [&](bool holds, std::string_view cause) {
    require(holds,
            "cannot keep kernels in '{}': {}. Set TESSERA_KERNEL_CACHE to another folder, or to "
            "'off'",
            folder_, cause);
  };
  fs::path path;
  for (const fs::path& part : fs::path(folder_)) {
    path /= part;
    if (mkdir(path.c_str(), S_IRWXU) == 0) continue;
    const int cause = errno;
    check(access(path.c_str(), F_OK) == 0, std::strerror(cause));
  }
  struct stat facts = {};
  check(stat(folder_.c_str(), &facts) == 0 && S_ISDIR(facts.st_mode), "it is not a folder");
  check(facts.st_uid == geteuid(), "it belongs to another user");
  check((facts.st_mode & (S_IWGRP | S_IWOTH)) == 0, "other users can write to it");
}

DiskCache DiskCache::from_environment() {
  const std::string named = variable("TESSERA_KERNEL_CACHE");
  if (!named.empty()) return named == "off" ? DiskCache() : DiskCache(named);
  std::string caches = variable("XDG_CACHE_HOME");
  if (!caches.starts_with('/')) {
    const std::string home = variable("HOME");
    if (!home.starts_with('/')) return {};
    caches = home + "/.cache";
  }
  try {
    return DiskCache(caches + "/tessera/kernels");
  } catch (const Error&) {
    return {};  // Clusters and containers often have a home that cannot be written to.
  }
}

DiskCache::Code DiskCache::find_or_make(const std::string& key,
                                        const std::function<Code()>& make) const {
  if (folder_.empty()) return make();
  const std::string path = fmt::format("{}/{}{}", folder_, kPrefix, digest(key));
  const std::string label = labelled(key);
  const std::string found = read_if_there(path);
  const std::string_view rest =
      std::string_view(found).substr(std::min(kDigestLength, found.size()));
  if (rest.starts_with(label) && found.starts_with(digest(rest))) {
    std::error_code ignored;
    fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
    return {rest.begin() + label.size(), rest.end()};
  }
  Code code = make();
  const std::string body = label + std::string(code.begin(), code.end());
  store(path, digest(body) + body);
  drop_least_used();
  return code;
}

void DiskCache::store(const std::string& path, const std::string& entry) const {
  std::string draft = fmt::format("{}/{}draft-XXXXXX", folder_, kPrefix);
  const int file = mkstemp(draft.data());
  if (file < 0) return;
  const bool is_whole = write(file, entry.data(), entry.size()) == std::ssize(entry);
  if (close(file) != 0 || !is_whole || std::rename(draft.c_str(), path.c_str()) != 0)
    unlink(draft.c_str());
}

// Other processes add and remove files meanwhile. Drafts that a killed one left age like the rest.
void DiskCache::drop_least_used() const {
  std::vector<std::tuple<fs::file_time_type, std::int64_t, fs::path>> files;
  std::error_code error;
  for (fs::directory_iterator file(folder_, error), end; !error && file != end;
       file.increment(error)) {
    if (!file->path().filename().string().starts_with(kPrefix)) continue;
    std::error_code gone;
    const auto bytes = static_cast<std::int64_t>(file->file_size(gone));
    if (!gone) files.emplace_back(file->last_write_time(gone), bytes, file->path());
  }
  std::sort(files.begin(), files.end(), std::greater<>());
  std::int64_t total = 0;
  for (const auto& [used, bytes, path] : files) {
    total += bytes;
    if (total > most_bytes_) fs::remove(path, error);
  }
}

}  // namespace tessera::cuda
