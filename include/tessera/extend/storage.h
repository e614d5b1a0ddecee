#pragma once

#include <tessera/device.h>

#include <cstddef>
#include <cstdint>

namespace tessera {

/// A block from the device's caching allocator, shared by the arrays that view it.
class Storage {
 public:
  /// New and uninitialised.
  Storage(std::size_t bytes, Device device);
  /// Memory that stays its owner's.
  Storage(std::byte* data, std::size_t bytes, Device device)
      : data_(data), bytes_(bytes), device_(device), is_borrowed_(true) {}
  ~Storage();
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  /// The block and its length. A dry run has no blocks.
  std::byte* data() const { return data_; }
  std::size_t bytes() const { return bytes_; }
  /// Whether the block has another owner, who may look at it too.
  bool is_borrowed() const { return is_borrowed_; }

  /// Counts the writes through any tensor that shares this block.
  std::uint64_t version = 0;

 private:
  std::byte* data_;
  std::size_t bytes_;
  Device device_;
  bool is_borrowed_ = false;
};

}  // namespace tessera
