#pragma once

#include <tessera/device.h>
#include <tessera/dtype.h>
#include <tessera/shape.h>

#include <optional>
#include <string>

namespace tessera {

/// What a file says of one of its tensors.
struct StoredTensor {
  std::string name;
  Shape shape;
  /// The dtype that it loads as: i32 and i64 for unsigned integers of 16 and 32 bits. None if
  /// Tessera cannot read it.
  std::optional<DType> dtype;
  /// The file's own word for the type of its elements.
  std::string stored_as;
};

struct LoadOptions {
  /// By default the file's.
  std::optional<DType> dtype = {};
  /// Of a plain tensor, by default `default_device()`. Other tensors are where their mesh is.
  std::optional<Device> device = {};
};

}  // namespace tessera
