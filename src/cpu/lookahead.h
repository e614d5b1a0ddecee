#pragma once

#include <algorithm>

#include "src/cpu/blocks.h"

namespace tessera::cpu {

inline constexpr std::int64_t kCacheLineBytes = 64;

// Prefetches a block with dense rows, a little at a time. A kernel that makes several passes over
// one block would otherwise leave memory idle during most of them.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const Block& block, Extent extent)
      : at_(block.data),
        end_(block.at(0, extent.columns)),
        rows_left_(extent.rows - 1),
        row_bytes_(end_ - at_),
        gap_(block.at(1) - end_),
        element_bytes_(size_of(block.dtype)) {}

  // Asks for the next `elements`, rounded up to cache lines. A call would spill every vector.
  [[gnu::always_inline]] void advance(std::int64_t elements) {
    for (std::int64_t bytes = elements * element_bytes_; bytes > 0 && (at_ < end_ || next_row());) {
      const std::byte* line = at_;
      const std::byte* stop = line + std::min(bytes, end_ - line);
      for (; line < stop; line += kCacheLineBytes) __builtin_prefetch(line, 0, kToSecondLevel);
      bytes -= line - at_;
      at_ = line;
    }
  }

 private:
  static constexpr int kToSecondLevel = 2;

  [[gnu::always_inline]] bool next_row() {
    if (rows_left_ <= 0) return false;
    --rows_left_;
    at_ = end_ + gap_;
    end_ = at_ + row_bytes_;
    return true;
  }

  const std::byte* at_ = nullptr;
  const std::byte* end_ = nullptr;
  std::int64_t rows_left_ = 0;
  std::int64_t row_bytes_ = 0;
  std::int64_t gap_ = 0;
  std::int64_t element_bytes_ = 0;
};

}  // namespace tessera::cpu
