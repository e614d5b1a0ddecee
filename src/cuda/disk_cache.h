#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace tessera::cuda {

// Machine code that outlives the process. Any number of processes may share a folder: an entry
// appears whole or not at all, and one that is damaged is made again.
class DiskCache {
 public:
  using Code = std::vector<char>;

  static constexpr std::int64_t kMostBytes = 128 << 20;

  // Keeps nothing.
  DiskCache() = default;
  // Makes the folder if need be. Throws unless it is this user's, and no other can write to it,
  // since what lies there gets run.
  explicit DiskCache(std::string folder, std::int64_t most_bytes = kMostBytes);

  // The one that TESSERA_KERNEL_CACHE names, or else the one in the user's cache. Where that second
  // cannot be used, it keeps nothing.
  static DiskCache from_environment();

  // What `make` gave for this key. Failing to keep it, as on a full disk, is no error.
  Code find_or_make(const std::string& key, const std::function<Code()>& make) const;

 private:
  void store(const std::string& path, const std::string& entry) const;
  void drop_least_used() const;

  std::string folder_;
  std::int64_t most_bytes_ = 0;
};

}  // namespace tessera::cuda
