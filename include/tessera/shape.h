#pragma once

#include <tessera/small_vector.h>
#include <tessera/text.h>

#include <cstdint>
#include <string>
#include <vector>

namespace tessera {

/// The most dimensions that a tensor may have.
inline constexpr int kMaxRank = 12;

/// One integer for each dimension: sizes, strides, offsets or a list of dimensions.
class Dims : public SmallVector<std::int64_t, 6> {
 public:
  using SmallVector::SmallVector;
  Dims(const std::vector<std::int64_t>& items) : SmallVector(items.begin(), items.end()) {}

  /// The number of entries.
  int rank() const { return static_cast<int>(size()); }

  /// The product of the entries: for a shape, its number of elements.
  std::int64_t numel() const {
    std::int64_t product = 1;
    for (const std::int64_t size : *this) product *= size;
    return product;
  }
};

/// The size of each dimension.
using Shape = Dims;

/// `[2,3]`.
std::string to_string(const Dims& dims);

/// The shape that `a` and `b` broadcast to, by NumPy's rule. Throws if there is none.
Shape broadcast_shapes(const Shape& a, const Shape& b);

/// `dim` counted from the front; negative values count from the back. Rank 0 accepts 0 and -1.
/// Throws if it is out of range.
int wrap_dim(std::int64_t dim, int rank);

}  // namespace tessera

TESSERA_PRINTS_AS_TEXT(tessera::Dims);
