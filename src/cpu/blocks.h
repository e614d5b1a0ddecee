#pragma once

#include <tessera/dtype.h>

#include <cstddef>
#include <cstdint>

// What `runs.h` does for runs, in two dimensions. Short rows and transposes are both fast.
namespace tessera::cpu {

struct Extent {
  std::int64_t rows = 1;
  std::int64_t columns = 1;

  std::int64_t count() const { return rows * columns; }
  bool operator==(const Extent&) const = default;
};

// Elements in memory. Strides count elements.
struct Block {
  std::byte* data;
  DType dtype;
  std::int64_t row_stride;
  std::int64_t column_stride;

  static Block dense(const void* data, DType dtype, Extent extent) {
    return {static_cast<std::byte*>(const_cast<void*>(data)), dtype, extent.columns, 1};
  }

  std::byte* at(std::int64_t row, std::int64_t column = 0) const {
    return data + (row * row_stride + column * column_stride) * size_of(dtype);
  }
  // Whether its elements, row after row, are evenly spaced.
  bool is_one_run(Extent extent) const {
    return extent.rows == 1 || row_stride == column_stride * extent.columns;
  }
  bool is_dense(Extent extent) const { return column_stride == 1 && is_one_run(extent); }
};

// Both have one dtype.
void copy_block(const Block& to, const Block& from, Extent extent);

// To and from a dense tile. `spare` has room for the block's elements.
void read_block(void* tile, DType tile_dtype, const Block& from, Extent extent, void* spare);
void write_block(const Block& to, const void* tile, DType tile_dtype, Extent extent, void* spare,
                 bool streaming);

}  // namespace tessera::cpu
