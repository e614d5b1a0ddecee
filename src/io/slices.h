#pragma once

#include <tessera/extend/array.h>

#include <functional>

#include "src/io/file.h"

// Boxes of a row-major array in a file, to and from arrays of any dtype, strides and device. At
// most a few megabytes pass through memory of their own.
namespace tessera::io {

// How a file holds one element.
struct Encoding {
  DType dtype = f32;
  // Fewer than `dtype` has, for an unsigned integer that loads as the next wider signed one.
  std::int64_t bytes = size_of(dtype);
  bool is_big_endian = false;
};

struct Slice {
  std::int64_t offset = 0;  // Of the whole array's first byte.
  Shape whole;
  Encoding encoding;
  Box box;
};

// Where bytes come from. Several threads may read at once.
struct Source {
  std::function<void(std::int64_t offset, void* bytes, std::int64_t count)> read_at;
  // Shorter runs of bytes are not worth a read each.
  std::int64_t shortest_run = 0;

  static Source of(const File& file);
};

// `into` has the shape of the box.
void read_slice(const Source& source, const Slice& slice, const Array& into);

// Reads the same bytes and drops them, to learn whether that throws. Also refuses a bad bool.
void check_slice(const Source& source, const Slice& slice);

// In the host's byte order.
void write_slice(const File& file, const Slice& slice, const Array& from);

// The bytes that lie together in the file at each place of the box.
std::int64_t run_bytes(const Slice& slice);

// A system call costs about as much as copying this many bytes.
inline constexpr std::int64_t kShortestRun = 512;

}  // namespace tessera::io
