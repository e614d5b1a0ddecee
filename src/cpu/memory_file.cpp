#include "src/cpu/memory_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>

namespace tessera::cpu {
namespace {

// MADV_COLLAPSE of Linux 6.1, which older C libraries do not name. Unlike MADV_HUGEPAGE, it works
// on shared memory under the distributions' default settings.
constexpr int kCollapse = 25;

}  // namespace

std::byte* map_file(int descriptor, std::int64_t offset, std::int64_t bytes, bool is_writable) {
  std::byte* start = map_aligned(bytes, PROT_NONE);
  if (start == nullptr) return nullptr;
  const int access = is_writable ? PROT_READ | PROT_WRITE : PROT_READ;
  if (mmap(start, bytes, access, MAP_SHARED | MAP_FIXED, descriptor, offset) == MAP_FAILED) {
    munmap(start, bytes);
    return nullptr;
  }
  madvise(start, bytes, MADV_DONTFORK);
  return start;
}

MemoryFile& MemoryFile::own() {
  // Never destroyed: tensors in static variables may outlive it.
  static auto& file = *new MemoryFile;
  return file;
}

// Where ranks have process numbers of their own, the path leads to some other file.
int MemoryFile::open(const Address& address) {
  const std::string path =
      "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
  struct stat file = {};
  const bool is_found = stat(path.c_str(), &file) == 0 && file.st_dev == address.device &&
                        file.st_ino == address.inode;
  return is_found ? ::open(path.c_str(), O_RDWR | O_CLOEXEC) : -1;
}

MemoryFile::Address MemoryFile::address() {
  const std::lock_guard lock(mutex_);
  if (address_.descriptor >= 0) return address_;
  const int descriptor = memfd_create("tessera", MFD_CLOEXEC);
  if (struct stat file = {}; fstat(descriptor, &file) == 0) {
    address_ = {getpid(), descriptor, file.st_dev, file.st_ino};
  }
  return address_;
}

std::optional<std::int64_t> MemoryFile::reserve(std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  const std::int64_t offset = size_;
  const std::int64_t size = offset + static_cast<std::int64_t>(round_up(bytes, kPageBytes));
  // Growing past `ulimit -f` would raise a signal.
  rlimit limit = {};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || static_cast<rlim_t>(size) > limit.rlim_cur ||
      ftruncate(address().descriptor, size) != 0) {
    return std::nullopt;
  }
  size_ = size;
  return offset;
}

bool MemoryFile::can_hold_blocks() {
  const std::lock_guard lock(mutex_);
  const std::optional<std::int64_t> offset = reserve(kPageBytes);
  std::byte* trial = offset ? map_file(address_.descriptor, *offset, kPageBytes, true) : nullptr;
  if (trial == nullptr) return false;
  const bool can = make_huge(trial);
  unmap_pages(trial, kPageBytes);
  return can;
}

void MemoryFile::set_holds_blocks(bool holds) {
  const std::lock_guard lock(mutex_);
  holds_blocks_ = holds;
}

std::byte* MemoryFile::map_pages(std::size_t bytes) {
  const std::optional<std::int64_t> offset = reserve(bytes);
  std::byte* start = offset ? map_file(address_.descriptor, *offset, bytes, true) : nullptr;
  if (start == nullptr) return nullptr;
  latest_offset_ = *offset;
  return latest_start_ = start;
}

void MemoryFile::unmap_pages(std::byte* start, std::size_t bytes) {
  madvise(start, bytes, MADV_REMOVE);
  munmap(start, bytes);
}

std::byte* MemoryFile::allocate(std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  auto* block = static_cast<std::byte*>(holds_blocks_ ? HugePages::allocate(bytes) : nullptr);
  if (block != nullptr) blocks_[block] = {bytes, latest_offset_ + (block - latest_start_)};
  return block;
}

// It can only be made from a small one. Any other error says that there is none just now.
bool MemoryFile::make_huge(std::byte* page) {
  return (madvise(page, 1, MADV_POPULATE_WRITE) == 0 &&
          madvise(page, kPageBytes, kCollapse) == 0) ||
         errno != EINVAL;
}

bool MemoryFile::release(std::byte* block) {
  const std::lock_guard lock(mutex_);
  const auto found = blocks_.extract(block);
  if (!found.empty()) HugePages::release(block, found.mapped().bytes);
  return !found.empty();
}

std::optional<std::int64_t> MemoryFile::offset_of(const std::byte* byte) {
  const std::lock_guard lock(mutex_);
  const auto found = blocks_.lower_bound(byte);
  if (found == blocks_.end() || byte >= found->first + found->second.bytes) return std::nullopt;
  return found->second.offset + (byte - found->first);
}

}  // namespace tessera::cpu
