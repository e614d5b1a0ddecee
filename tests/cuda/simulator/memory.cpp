#include <sys/mman.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>

#include "tests/cuda/simulator/device.h"

namespace simulator {
namespace {

constexpr std::size_t kCapacity = std::size_t{16} << 30;
constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kAlignment = 256;
constexpr std::size_t kGranule = 16;

constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

char* reserve(std::size_t bytes, int protection) {
  void* start =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  expect(start != MAP_FAILED, "there is no address space for the simulated GPU");
  return static_cast<char*>(start);
}

// Addresses are never used twice, and blocks lie apart, so that stray accesses hit nothing.
struct Memory {
  Memory() {
    start += -reinterpret_cast<std::uintptr_t>(start) % kHugePage;
    madvise(start, kCapacity, MADV_HUGEPAGE);
  }
  void protect(int protection) const { mprotect(start, round_up(used, kHugePage), protection); }

  char* start = reserve(kCapacity + kHugePage, PROT_NONE);
  char* is_live = reserve(kCapacity / kGranule, PROT_READ | PROT_WRITE);
  std::size_t used = 0;
  std::map<void*, std::size_t> blocks;
};

Memory& memory = *new Memory;

using Page = std::array<char, 1024>;
alignas(kAlignment) Page mapped;
std::size_t mapped_used = 0;
Page host_view;
std::optional<Page> unpublished;

}  // namespace

void refuse(const std::string& why) {
  std::fprintf(stderr, "simulated GPU: %s\n", why.c_str());
  std::abort();
}

DeviceAccess::DeviceAccess() { memory.protect(PROT_READ | PROT_WRITE); }
DeviceAccess::~DeviceAccess() { memory.protect(PROT_NONE); }

void* allocate(std::size_t bytes) {
  const std::size_t offset = memory.used + kAlignment;
  if (bytes > kCapacity - kHugePage - offset) return nullptr;
  memory.used = round_up(offset + bytes, kAlignment);
  std::memset(memory.is_live + offset / kGranule, 1, round_up(bytes, kGranule) / kGranule);
  memory.blocks[memory.start + offset] = bytes;
  const DeviceAccess access;
  return std::memset(memory.start + offset, 0xff, bytes);
}

void release(void* block) {
  const auto entry = memory.blocks.extract(block);
  expect(!entry.empty(), "cudaFree of something that cudaMalloc did not give");
  std::memset(memory.is_live + (static_cast<char*>(block) - memory.start) / kGranule, 0,
              round_up(entry.mapped(), kGranule) / kGranule);
}

bool is_allocated(const void* first, std::size_t bytes) {
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(first) - reinterpret_cast<std::uintptr_t>(memory.start);
  if (offset >= memory.used || bytes > memory.used - offset) return false;
  for (std::size_t i = offset / kGranule; i * kGranule < offset + bytes; ++i) {
    if (!memory.is_live[i]) return false;
  }
  return true;
}

MappedAccess::MappedAccess() {
  host_view = mapped;
  mapped = unpublished.value_or(mapped);
}

MappedAccess::~MappedAccess() {
  if (mapped != host_view) unpublished = mapped;
  mapped = host_view;
}

void publish_mapped() {
  mapped = unpublished.value_or(mapped);
  unpublished.reset();
}

void* allocate_mapped(std::size_t bytes) {
  expect(mapped_used + bytes <= sizeof(mapped), "the simulator has little pinned memory");
  void* block = mapped.data() + mapped_used;
  mapped_used += round_up(bytes, kAlignment);
  return block;
}

bool is_mapped(const void* first, std::size_t bytes) {
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(first) - reinterpret_cast<std::uintptr_t>(mapped.data());
  return offset < mapped_used && offset + bytes <= mapped_used;
}

float simulator_f16_to_f32(std::uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? std::ldexp(fraction, -24)
                                     : std::ldexp(fraction + 1024, exponent - 25);
  return bits >> 15 ? -size : size;
}

std::uint16_t simulator_f32_to_f16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::abs(value) >= 65520) return sign | 0x7c00;
  const int exponent = std::max(std::ilogb(value), -14);
  const int steps = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), 10 - exponent)));
  return sign | (((exponent + 14) << 10) + steps);
}

std::uint16_t simulator_f32_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace simulator
