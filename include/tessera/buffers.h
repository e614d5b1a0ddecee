#pragma once

#include <tessera/tensor.h>

#include <functional>

/// Tensors over a program's own memory.
namespace tessera {

struct BlobOptions {
  /// The elements between neighbours along each dimension, none negative. By default row-major.
  Dims strides = {};
  Device device = Device::cpu;
  /// Called with the pointer once no tensor or kernel uses the memory, and not if `from_blob`
  /// throws. Without one, the memory must outlive the tensor, its views and what `backward` saved.
  std::function<void(void*)> deleter = {};
};

/// A plain tensor over `data`, which is not copied and need be aligned only for its dtype.
/// `from_local` then makes it one rank's part of a sharded tensor.
///
/// Tessera does not notice the program's own writes. Later ops read the new values, but for what is
/// kept from earlier ones: the value of a pending reduction, and a view that had to move data. Wrap
/// the buffer again to drop those.
Tensor from_blob(void* data, const Shape& shape, DType dtype, const BlobOptions& options = {});

/// The same, in the dtype of `T`.
template <Element T>
Tensor from_blob(T* data, const Shape& shape, const BlobOptions& options = {}) {
  return from_blob(static_cast<void*>(data), shape, dtype_of<T>(), options);
}

}  // namespace tessera
