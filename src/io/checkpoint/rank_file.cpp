#include "src/io/checkpoint/rank_file.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

#include "src/io/checksum.h"
#include "src/io/paths.h"

namespace tessera::io {
namespace {

constexpr std::int64_t kBlockBytes = 4096;
constexpr std::int64_t kSumBytes = sizeof(std::uint64_t);
// Checksums are taken while these are still in the cache.
constexpr std::int64_t kBlocksPerCall = 128;
constexpr std::int64_t kCallBytes = kBlocksPerCall * kBlockBytes;
constexpr std::int64_t kBytesPerSync = 16 * kCallBytes;
// Shorter reads go through a buffer of whole blocks.
constexpr std::int64_t kBufferBytes = 4 * kBlockBytes;

constexpr std::string_view kPrefix = "rank-", kEnding = ".bin", kDraftEnding = ".bin.partial";

std::int64_t blocks_in(std::int64_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes; }

// So a block that is sound, but from another save, rank or place, does not match.
std::uint64_t first_seed(std::uint64_t id, int rank) {
  return id + (static_cast<std::uint64_t>(rank) << 40);
}

void write_with_checksums(const File& file, std::uint64_t seed, std::span<const std::byte> pieces,
                          const std::atomic<bool>& is_cancelled) {
  const std::int64_t size = std::ssize(pieces);
  std::vector<std::uint64_t> sums;
  sums.reserve(blocks_in(size));
  for (std::int64_t start = 0; start < size; start += kCallBytes) {
    require(!is_cancelled, "writing '{}' was cancelled", file.path());
    const std::int64_t end = std::min(start + kCallBytes, size);
    file.write_at(start, &pieces[start], end - start);
    for (std::int64_t at = start; at < end; at += kBlockBytes) {
      sums.push_back(checksum(&pieces[at], std::min(kBlockBytes, end - at), seed + sums.size()));
    }
    if (end % kBytesPerSync == 0) file.start_sync();
  }
  file.write_at(size, sums.data(), std::ssize(sums) * kSumBytes);
  file.sync();
}

}  // namespace

RankFile::RankFile(const std::string& folder, const Manifest& manifest, int rank)
    : file_(File::regular(join_path(folder, name(rank)))),
      piece_bytes_(manifest.file_bytes[rank]),
      first_seed_(first_seed(manifest.id, rank)) {
  const std::int64_t expected = piece_bytes_ + blocks_in(piece_bytes_) * kSumBytes;
  const std::int64_t size = file_.size();
  require(size == expected, "'{}' has {} bytes and should have {}{}", file_.path(), size, expected,
          size < expected ? ": it may have been cut short" : "");
}

std::string RankFile::name(int rank) { return fmt::format("{}{:05}{}", kPrefix, rank, kEnding); }

bool RankFile::is_name(std::string_view name, bool is_draft) {
  const std::size_t digits_end = name.find_first_not_of("0123456789", kPrefix.size());
  return name.starts_with(kPrefix) && digits_end != std::string_view::npos &&
         digits_end >= kPrefix.size() + 5 &&
         name.substr(digits_end) == (is_draft ? kDraftEnding : kEnding);
}

void RankFile::write(const std::string& folder, std::uint64_t id, int rank,
                     std::span<const std::byte> pieces, const std::atomic<bool>& is_cancelled) {
  require(is_folder(folder), "'{}' is not there: all ranks must share one file system", folder);
  const std::string path = join_path(folder, name(rank));
  const std::string draft = path + std::string(kDraftEnding.substr(kEnding.size()));
  try {
    write_with_checksums(File(draft, "wbxe"), first_seed(id, rank), pieces, is_cancelled);
    rename_path(draft, path);
  } catch (...) {
    std::remove(draft.c_str());
    throw;
  }
}

Source RankFile::source() const {
  return {[this](std::int64_t offset, void* bytes, std::int64_t count) {
            read_at(offset, static_cast<std::byte*>(bytes), count);
          },
          kBufferBytes};
}

void RankFile::read_at(std::int64_t offset, std::byte* bytes, std::int64_t count) const {
  for (const std::int64_t end = offset + count; offset < end;) {
    const std::int64_t skipped = offset % kBlockBytes;
    std::int64_t taken = std::min(kCallBytes, (end - offset) / kBlockBytes * kBlockBytes);
    if (skipped == 0 && taken >= kBufferBytes) {
      read_blocks(offset, bytes, taken);
    } else {
      std::array<std::byte, kBufferBytes> buffer;
      taken = std::min(end - offset, kBufferBytes - skipped);
      const std::int64_t start = offset - skipped;
      read_blocks(start, buffer.data(),
                  std::min(blocks_in(skipped + taken) * kBlockBytes, piece_bytes_ - start));
      std::memcpy(bytes, &buffer[skipped], taken);
    }
    offset += taken;
    bytes += taken;
  }
}

void RankFile::read_blocks(std::int64_t offset, std::byte* bytes, std::int64_t count) const {
  const std::int64_t first = offset / kBlockBytes;
  std::array<std::uint64_t, kBlocksPerCall> sums;
  file_.read_at(piece_bytes_ + first * kSumBytes, sums.data(), blocks_in(count) * kSumBytes);
  file_.read_at(offset, bytes, count);
  for (std::int64_t i = 0, at = 0; at < count; ++i, at += kBlockBytes) {
    const std::int64_t length = std::min(kBlockBytes, count - at);
    require(checksum(bytes + at, length, first_seed_ + first + i) == sums[i],
            "'{}' is damaged or from another checkpoint: the {} bytes from byte {} do not match "
            "their checksum",
            file_.path(), length, offset + at);
  }
}

}  // namespace tessera::io
