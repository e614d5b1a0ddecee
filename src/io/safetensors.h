#pragma once

#include <tessera/tensor.h>

#include <map>

#include "src/io/file.h"

namespace tessera {

// A file in the safetensors format. Opening it checks the whole header against the file's size,
// and reads no tensor.
class SafetensorsFile {
 public:
  struct Entry {
    Shape shape;
    DType dtype = f32;
    // Counted from the end of the header.
    std::int64_t begin = 0;
    std::int64_t end = 0;
  };
  using Entries = std::map<std::string, Entry, std::less<>>;

  explicit SafetensorsFile(const std::string& path);

  const Entries& entries() const { return entries_; }
  // A plain tensor on the CPU. Throws, naming the nearest, if there is none of that name.
  Tensor load(std::string_view name) const;

 private:
  void read_header();
  void check_tiling() const;

  File file_;
  std::int64_t data_start_ = 0;
  Entries entries_;
};

}  // namespace tessera
