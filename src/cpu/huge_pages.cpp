#include "src/cpu/huge_pages.h"

#include <sys/mman.h>

#include <algorithm>

namespace tessera::cpu {
namespace {

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kPage = HugePages::kPageBytes;
// Address space costs nothing until it is touched.
constexpr std::size_t kLeastMapped = std::size_t{64} << 20;
// Arrays that a kernel walks in step would otherwise meet in the same sets of every cache.
constexpr std::size_t kSkew = 17 * kCacheLine;

std::size_t span_of(std::size_t bytes) { return round_up(bytes, kCacheLine) + kSkew; }

}  // namespace

std::byte* page_of(std::byte* address) {
  return address - reinterpret_cast<std::uintptr_t>(address) % kPage;
}

std::byte* map_aligned(std::size_t bytes, int access) {
  void* mapped = mmap(nullptr, bytes + kPage, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* room = static_cast<std::byte*>(mapped);
  std::byte* start = page_of(room + kPage - 1);
  if (start != room) munmap(room, start - room);
  munmap(start + bytes, room + kPage - start);
  return start;
}

std::byte* HugePages::map_pages(std::size_t bytes) {
  std::byte* start = map_aligned(bytes, PROT_READ | PROT_WRITE);
  if (start != nullptr) madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

void HugePages::unmap_pages(std::byte* start, std::size_t bytes) { munmap(start, bytes); }

void* HugePages::allocate(std::size_t bytes) {
  const std::size_t span = span_of(bytes);
  const std::lock_guard lock(mutex_);
  if (std::byte* gap = take_gap(span)) return gap;
  if (span >= static_cast<std::size_t>(end_ - next_) && !map_more(span + 1)) return nullptr;
  std::byte* block = next_;
  next_ += span;
  if (page_of(next_) != next_) ++sharers_[page_of(next_)];
  return block;
}

void HugePages::release(void* block, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  unmap(static_cast<std::byte*>(block), static_cast<std::byte*>(block) + span_of(bytes));
}

std::byte* HugePages::take_gap(std::size_t bytes) {
  if (bytes >= kPage) return nullptr;
  const auto found = std::find_if(gaps_.begin(), gaps_.end(), [&](const auto& gap) {
    return static_cast<std::size_t>(gap.second - gap.first) >= bytes;
  });
  if (found == gaps_.end()) return nullptr;
  const auto [begin, end] = *found;
  gaps_.erase(found);
  if (begin + bytes != end) gaps_[begin + bytes] = end;
  ++sharers_[page_of(begin)];
  return begin;
}

bool HugePages::map_more(std::size_t bytes) {
  const std::size_t size = std::max(round_up(bytes, kPage), kLeastMapped);
  std::byte* start = map_pages(size);
  if (start == nullptr) return false;
  if (next_ != nullptr) unmap(next_, end_);
  next_ = start;
  end_ = start + size;
  return true;
}

void HugePages::unmap(std::byte* begin, std::byte* end) {
  std::byte* first = page_of(begin);
  std::byte* last = page_of(end - 1);
  std::byte* from = leave_to_others(begin, std::min(end, first + kPage)) ? first + kPage : first;
  std::byte* to = last != first && leave_to_others(last, end) ? last : last + kPage;
  if (from < to) unmap_pages(from, to - from);
}

// Gives up a block's part of one page. False if no other block touches that.
bool HugePages::leave_to_others(std::byte* begin, std::byte* end) {
  std::byte* page = page_of(begin);
  const auto found = sharers_.find(page);
  if (found == sharers_.end()) {
    gaps_.erase(gaps_.lower_bound(page), gaps_.lower_bound(page + kPage));
    return false;
  }
  if (--found->second == 0) sharers_.erase(found);

  if (end != page + kPage) {
    if (const auto after = gaps_.extract(end)) end = after.mapped();
  }
  const auto next = gaps_.lower_bound(begin);
  const bool follows_gap =
      begin != page && next != gaps_.begin() && std::prev(next)->second == begin;
  gaps_[follows_gap ? std::prev(next)->first : begin] = end;
  return true;
}

}  // namespace tessera::cpu
