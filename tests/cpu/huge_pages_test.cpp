#include "src/cpu/huge_pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <random>
#include <span>
#include <vector>

#include "tests/support/catch.h"

namespace tessera::cpu {
namespace {

bool is_mapped(unsigned char* address) {
  unsigned char is_resident = 0;
  return mincore(address - reinterpret_cast<std::uintptr_t>(address) % HugePages::kPageBytes, 1,
                 &is_resident) == 0;
}

TEST_CASE("blocks on huge pages outlast their neighbours, and the last one returns a page") {
  std::mt19937_64 engine(GENERATE(range(0, 3)));
  HugePages pages;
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
    return is_mapped(&block.front()) || (&block.back() != last && is_mapped(&block.back()));
  }));
}

TEST_CASE("a block that the system cannot give is null") {
  HugePages pages;
  CHECK(pages.allocate(std::size_t{1} << 60) == nullptr);
  CHECK(pages.allocate(1000) != nullptr);
}

}  // namespace
}  // namespace tessera::cpu
