#pragma once

#include <tessera/io/stored.h>

#include "src/io/slices.h"
#include "src/io/team.h"

// Whole tensors to and from files, each rank its own slices.
namespace tessera::io {

// Throws, on all ranks alike, if `target` may not be overwritten.
void check_overwritable(const Tensor& target);

// Has `fill` write this rank's part of `target`, given its box. `lineage` stands for the values.
void overwrite(const Tensor& target, std::uint64_t lineage,
               const std::function<void(const Box&, const Array&)>& fill);

// A tensor that is to be loaded.
Tensor allocate_for(const Shape& shape, DType stored, const Layout& layout,
                    const LoadOptions& options);

// Where a tensor lies in a file.
struct Region {
  std::string name;  // For errors.
  Tensor tensor;
  Slice slice;
  // The tensor's dimension for each of the file's.
  Dims order;
};

// The order of a tensor whose last two dimensions may be swapped.
Dims order_of(int rank, bool transposed);
Dims reordered(const Dims& dims, const Dims& order);

struct FileRead {
  const File& file;
  std::int64_t file_size;  // When its header was read.
  Region region;
};

// Checks all, on all ranks that take part, before it changes a tensor. They must have read the same
// headers, for which `fingerprint` stands.
void read_regions(const std::vector<FileRead>& reads, std::uint64_t fingerprint);

// Writes `header` and the regions that follow it. The file appears when it is whole.
void write_regions(const std::string& path, const std::string& header, std::vector<Region> regions);

}  // namespace tessera::io
