#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

#include "src/cpu/huge_pages.h"

namespace tessera::cpu {

// Maps whole huge pages of a file at an address that lets them stay huge. Null if it cannot. A
// child process does not get the mapping, through which it would write to its parent's tensors.
std::byte* map_file(int descriptor, std::int64_t offset, std::int64_t bytes, bool is_writable);

// A file in memory, in which this process keeps its large blocks, so that the other ranks of its
// host can read them in place. It has no name, and goes with the last process that has it open. No
// offset is used twice, so a mapping of it never has to be withdrawn.
class MemoryFile final : private HugePages {
 public:
  // What another process needs to open it.
  struct Address {
    std::int32_t process = 0;
    std::int32_t descriptor = -1;
    std::uint64_t device = 0;
    std::uint64_t inode = 0;
  };

  static MemoryFile& own();
  // A descriptor of some process's file, or -1 where the system forbids that.
  static int open(const Address& address);

  // Makes the file, unless it exists.
  Address address();
  // The offset of a new range, which takes no memory until it is written.
  std::optional<std::int64_t> reserve(std::int64_t bytes);
  // Whether it can have huge pages. Without them, every op on its blocks would be slower.
  bool can_hold_blocks();
  // It holds no new blocks unless this is set.
  void set_holds_blocks(bool holds);

  // Null if the block should be the process's own, or cannot be had.
  std::byte* allocate(std::int64_t bytes);
  // Gives memory to a page of a new block, so that it is a huge one. False if the system knows of
  // no way to.
  static bool make_huge(std::byte* page);
  // False if the block is not from here.
  bool release(std::byte* block);
  // Where in the file a byte lies, if it does.
  std::optional<std::int64_t> offset_of(const std::byte* byte);

 private:
  struct Block {
    std::int64_t bytes;
    std::int64_t offset;
  };

  std::byte* map_pages(std::size_t bytes) override;
  void unmap_pages(std::byte* start, std::size_t bytes) override;

  std::recursive_mutex mutex_;
  Address address_;
  std::int64_t size_ = 0;
  bool holds_blocks_ = false;
  // The pages that were mapped last, from which new blocks come.
  std::byte* latest_start_ = nullptr;
  std::int64_t latest_offset_ = 0;
  std::map<const std::byte*, Block, std::greater<>> blocks_;
};

}  // namespace tessera::cpu
