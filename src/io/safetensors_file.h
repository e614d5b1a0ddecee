#pragma once

#include <tessera/io/stored.h>

#include <map>

#include "src/io/slices.h"

namespace tessera::io {

// The header of one file in the safetensors format. Opening it checks all of that against the
// file's size, and reads no tensor.
class SafetensorsFile {
 public:
  struct Entry {
    StoredTensor tensor;
    // Counted from the end of the header.
    std::int64_t begin = 0;
    std::int64_t end = 0;
    std::int64_t element_bytes = 0;
  };
  using Entries = std::map<std::string, Entry, std::less<>>;
  using Metadata = std::map<std::string, std::string>;

  explicit SafetensorsFile(const std::string& path);

  // All that comes before the data of these entries, which tile it.
  static std::string header_for(const std::vector<Entry>& entries, const Metadata& metadata);

  const File& file() const { return file_; }
  std::int64_t size() const { return size_; }
  std::uint64_t header_hash() const { return header_hash_; }
  const Entries& entries() const { return entries_; }
  const Metadata& metadata() const { return metadata_; }
  // All of an entry. Throws if Tessera has no dtype for it.
  Slice slice_of(const Entry& entry) const;

 private:
  void read_header();
  void check_tiling() const;

  File file_;
  std::int64_t size_;
  std::int64_t data_start_ = 0;
  std::uint64_t header_hash_ = 0;
  Entries entries_;
  Metadata metadata_;
};

}  // namespace tessera::io
