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

}  // namespace

PeerMemory::Offer PeerMemory::offer(std::int64_t segment_bytes) {
  MemoryFile& file = MemoryFile::own();
  return {file.address(), file.reserve(segment_bytes).value_or(-1)};
}

PeerMemory::PeerMemory(const std::vector<Offer>& offers, std::int64_t segment_bytes)
    : segment_bytes_(round_up(segment_bytes, kHugePage)) {
  for (const Offer& offer : offers) {
    File& file = files_.emplace_back();
    if (offer.segment >= 0) file.descriptor = MemoryFile::open(offer.file);
    if (file.descriptor >= 0) {
      file.segment = cpu::map_file(file.descriptor, offer.segment, segment_bytes_, true);
    }
    is_complete_ &= file.segment != nullptr;
  }
}

PeerMemory::~PeerMemory() {
  unmap_windows();
  if (std::byte* own = segment(this_process.local_rank)) madvise(own, segment_bytes_, MADV_REMOVE);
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
