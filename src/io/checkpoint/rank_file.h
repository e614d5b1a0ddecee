#pragma once

#include <atomic>

#include "src/io/checkpoint/manifest.h"
#include "src/io/slices.h"

namespace tessera::io {

// The pieces that one rank wrote, then a checksum for each block of them.
class RankFile {
 public:
  // Throws unless it has the size that the manifest gives it.
  RankFile(const std::string& folder, const Manifest& manifest, int rank);

  static std::string name(int rank);
  // Whether it is such a name, or with `is_draft`, that of a file that is still being written.
  static bool is_name(std::string_view name, bool is_draft = false);

  // The file gets its name once it is on the disk, and a failure leaves none.
  static void write(const std::string& folder, std::uint64_t id, int rank,
                    std::span<const std::byte> pieces, const std::atomic<bool>& is_cancelled);

  // Its reads throw unless the blocks that they touch match their checksums.
  Source source() const;

 private:
  void read_at(std::int64_t offset, std::byte* bytes, std::int64_t count) const;
  void read_blocks(std::int64_t offset, std::byte* bytes, std::int64_t count) const;

  File file_;
  std::int64_t piece_bytes_;
  std::uint64_t first_seed_;
};

}  // namespace tessera::io
