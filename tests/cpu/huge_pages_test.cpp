#include "src/cpu/huge_pages.h"

#include <algorithm>
#include <random>
#include <set>
#include <span>
#include <vector>

#include "tests/support/catch.h"

namespace tessera::cpu {
namespace {

// It keeps its own account, since the process may map a returned address again at any time.
class CountedPages final : public HugePages {
 public:
  bool holds(unsigned char* address) const {
    return held_.contains(page_of(reinterpret_cast<std::byte*>(address)));
  }

 private:
  std::byte* map_pages(std::size_t bytes) override {
    std::byte* start = HugePages::map_pages(bytes);
    for (std::size_t at = 0; at < bytes; at += kPageBytes) held_.insert(start + at);
    return start;
  }
  void unmap_pages(std::byte* start, std::size_t bytes) override {
    for (std::size_t at = 0; at < bytes; at += kPageBytes) REQUIRE(held_.erase(start + at) == 1);
    HugePages::unmap_pages(start, bytes);
  }

  std::set<std::byte*> held_;
};

TEST_CASE("blocks on huge pages outlast their neighbours, and the last one returns a page") {
  std::mt19937_64 engine(GENERATE(range(0, 3)));
  CountedPages pages;
  std::vector<std::span<unsigned char>> blocks;
  const auto mark_of = [](std::span<unsigned char> block) { return block.size() % 251; };
  for (int i = 0; i < 40; ++i) {
    const std::size_t bytes = 2 + engine() % (i % 10 == 9 ? 70 << 20 : 1 << 20);
    const auto block =
        blocks.emplace_back(static_cast<unsigned char*>(pages.allocate(bytes)), bytes);
    REQUIRE(reinterpret_cast<std::uintptr_t>(block.data()) % 64 == 0);
    block.front() = block.back() = mark_of(block);
  }
  // The next block would start on the page where this one ends.
  const unsigned char* last = &blocks.back().back();

  std::shuffle(blocks.begin(), blocks.end(), engine);
  for (const auto block : blocks) {
    CHECK(block.front() == mark_of(block));
    CHECK(block.back() == mark_of(block));
    pages.release(block.data(), block.size());
  }
  CHECK(std::none_of(blocks.begin(), blocks.end(), [&](std::span<unsigned char> block) {
    return pages.holds(&block.front()) || (&block.back() != last && pages.holds(&block.back()));
  }));
}

TEST_CASE("a block that the system cannot give is null") {
  HugePages pages;
  CHECK(pages.allocate(std::size_t{1} << 60) == nullptr);
  CHECK(pages.allocate(1000) != nullptr);
}

}  // namespace
}  // namespace tessera::cpu
