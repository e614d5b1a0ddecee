#include "collectives/peer_memory.h"

#include <sys/mman.h>
#include <tessera/error.h>
#include <unistd.h>

#include "src/layout/process.h"

namespace tessera::comm {
namespace {

using cpu::MemoryFile;
using cpu::round_up;

constexpr std::int64_t kHugePage = cpu::HugePages::kPageBytes;
constexpr std::int64_t kMostWindowBytes = 16 << 20;

std::byte* map_segment(const MemoryFile::Address& address, std::int64_t bytes) {
  const int descriptor = MemoryFile::open(address);
  if (descriptor < 0) return nullptr;
  std::byte* start = cpu::map_file(descriptor, 0, bytes, true);
  close(descriptor);
  // A core dump would fill every page of every rank's segment.
  if (start != nullptr) madvise(start, bytes, MADV_DONTDUMP);
  return start;
}

}  // namespace

PeerMemory::Offer PeerMemory::offer(std::int64_t segment_bytes) {
  return {MemoryFile::own().address(), MemoryFile::create(round_up(segment_bytes, kHugePage))};
}

PeerMemory::PeerMemory(const std::vector<Offer>& offers, std::int64_t segment_bytes)
    : segment_bytes_(round_up(segment_bytes, kHugePage)),
      own_segment_descriptor_(offers[this_process.local_rank].segment.descriptor) {
  for (const Offer& offer : offers) {
    const File& file = files_.emplace_back(
        File{MemoryFile::open(offer.blocks), map_segment(offer.segment, segment_bytes_)});
    is_complete_ &= file.descriptor >= 0 && file.segment != nullptr;
  }
}

PeerMemory::~PeerMemory() {
  unmap_windows();
  if (own_segment_descriptor_ >= 0) close(own_segment_descriptor_);
  for (const File& file : files_) {
    if (file.segment != nullptr) munmap(file.segment, segment_bytes_);
    if (file.descriptor >= 0) close(file.descriptor);
  }
}

Array PeerMemory::view(int owner, std::int64_t offset, const Array& like, Dims strides) {
  std::int64_t elements = 1;
  for (int dim = 0; dim < like.rank(); ++dim) elements += (like.size(dim) - 1) * strides[dim];
  const Window& window = window_over(owner, offset, offset + elements * size_of(like.dtype()));
  return window.bytes.reinterpret(like.dtype(), {}, offset - window.offset)
      .as_strided(like.shape(), std::move(strides));
}

const PeerMemory::Window& PeerMemory::window_over(int owner, std::int64_t begin, std::int64_t end) {
  for (const Window& window : windows_) {
    if (window.owner == owner && window.offset <= begin &&
        end <= window.offset + window.bytes.size(0)) {
      return window;
    }
  }
  begin -= begin % kHugePage;
  const std::int64_t bytes = round_up(end - begin, kHugePage);
  std::byte* start = cpu::map_file(files_[owner].descriptor, begin, bytes, false);
  require(start != nullptr,
          "out of address space: {} bytes of another rank's memory could not be mapped. Raise "
          "`ulimit -v`, or set TESSERA_SHARED_MEMORY=0",
          bytes);
  window_bytes_ += bytes;
  windows_.push_back({owner, begin, Array::borrowed(start, {bytes}, u8, Device::cpu)});
  return windows_.back();
}

void PeerMemory::trim() {
  if (window_bytes_ > kMostWindowBytes) unmap_windows();
}

void PeerMemory::unmap_windows() {
  for (const Window& window : windows_) munmap(window.bytes.data(), window.bytes.size(0));
  windows_.clear();
  window_bytes_ = 0;
}

}  // namespace tessera::comm
