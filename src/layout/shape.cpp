#include <fmt/ranges.h>
#include <tessera/error.h>
#include <tessera/shape.h>

namespace tessera {

std::string to_string(const Dims& dims) {
  return fmt::format("[{}]", fmt::join(dims.begin(), dims.end(), ","));
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  const bool a_is_longer = a.rank() >= b.rank();
  Shape result = a_is_longer ? a : b;
  const Shape& shorter = a_is_longer ? b : a;
  for (int dim = 0; dim < shorter.rank(); ++dim) {
    std::int64_t& size = result[result.rank() - shorter.rank() + dim];
    require(size == shorter[dim] || size == 1 || shorter[dim] == 1,
            "shapes {} and {} do not broadcast: sizes {} and {} meet, and neither is 1", a, b,
            a_is_longer ? size : shorter[dim], a_is_longer ? shorter[dim] : size);
    if (size == 1) size = shorter[dim];
  }
  return result;
}

int wrap_dim(std::int64_t dim, int rank) {
  const int count = std::max(rank, 1);
  require(dim >= -count && dim < count,
          "dimension {} is out of range for a {}-d tensor: expected {} to {}", dim, rank, -count,
          count - 1);
  return static_cast<int>(dim < 0 ? dim + count : dim);
}

}  // namespace tessera
