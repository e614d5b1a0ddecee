#pragma once

#include <tessera/extend/array.h>

#include <vector>

#include "src/cpu/memory_file.h"

namespace tessera::comm {

// The memory files of a host's ranks, as one of them sees them. Owners are local ranks.
class PeerMemory {
 public:
  // What each rank tells the others: the file of its blocks, and that of its segment.
  struct Offer {
    cpu::MemoryFile::Address blocks;
    cpu::MemoryFile::Address segment;
  };

  // A new segment of zeros, which all ranks of the host will keep mapped. It goes with the last.
  static Offer offer(std::int64_t segment_bytes);

  PeerMemory(const std::vector<Offer>& offers, std::int64_t segment_bytes);
  ~PeerMemory();
  PeerMemory(const PeerMemory&) = delete;
  PeerMemory& operator=(const PeerMemory&) = delete;

  // False where the system keeps this rank from some other's file.
  bool is_complete() const { return is_complete_; }
  std::byte* segment(int owner) const { return files_[owner].segment; }

  // The elements of `like` that start at `offset` of a file, to be read until the next `trim`.
  Array view(int owner, std::int64_t offset, const Array& like, Dims strides);
  // Unmaps what `view` has mapped, once that is much: it counts towards this process's size.
  void trim();

 private:
  struct File {
    int descriptor = -1;
    std::byte* segment = nullptr;
  };
  struct Window {
    int owner;
    std::int64_t offset;
    Array bytes;
  };

  const Window& window_over(int owner, std::int64_t begin, std::int64_t end);
  void unmap_windows();

  std::int64_t segment_bytes_;
  int own_segment_descriptor_;
  std::vector<File> files_;
  bool is_complete_ = true;
  std::vector<Window> windows_;
  std::int64_t window_bytes_ = 0;
};

}  // namespace tessera::comm
