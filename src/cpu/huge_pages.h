#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>

namespace tessera::cpu {

constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

// The start of the huge page in which `address` lies.
std::byte* page_of(std::byte* address);

// New private memory that starts at a huge page, with `mmap`'s kind of `access`. Null if there is
// none.
std::byte* map_aligned(std::size_t bytes, int access);

// Lays blocks side by side on huge pages. On small pages, faults and misses in the TLB cost as much
// as the arithmetic, and `malloc` cannot avoid them: it hands on memory that already has small
// pages, and the end of a block never fills a huge one. A page goes back to the system with the
// last block that touches it, and until then its gaps serve new blocks.
class HugePages {
 public:
  static constexpr std::size_t kPageBytes = std::size_t{2} << 20;

  virtual ~HugePages() = default;

  // Null when memory has run out. Blocks are aligned to 64 bytes.
  void* allocate(std::size_t bytes);
  void release(void* block, std::size_t bytes);

 protected:
  // Where whole pages come from and go. By default they are the process's own.
  virtual std::byte* map_pages(std::size_t bytes);
  virtual void unmap_pages(std::byte* start, std::size_t bytes);

 private:
  std::byte* take_gap(std::size_t bytes);
  bool map_more(std::size_t bytes);
  void unmap(std::byte* begin, std::byte* end);
  bool leave_to_others(std::byte* begin, std::byte* end);

  std::mutex mutex_;
  // What is mapped and has not been handed out. It counts as a block.
  std::byte* next_ = nullptr;
  std::byte* end_ = nullptr;
  // For each page that several blocks touch: how many more than one.
  std::unordered_map<const std::byte*, int> sharers_;
  // The free ranges of pages that blocks still touch, from start to end. Each lies in one page.
  std::map<std::byte*, std::byte*> gaps_;
};

}  // namespace tessera::cpu
