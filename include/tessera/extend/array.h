#pragma once

#include <tessera/device.h>
#include <tessera/dtype.h>
#include <tessera/extend/storage.h>
#include <tessera/layout.h>
#include <tessera/shape.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>

namespace tessera {

/// One rank's strided elements. Copies share them, and a const array may be written through.
/// Strides count elements and are never negative; a broadcast dimension has stride 0.
class Array {
 public:
  Array() = default;
  /// New, row-major and uninitialised.
  Array(const Shape& shape, DType dtype, Device device);
  /// New and uninitialised, with its dimensions in the order in which `strides` has them.
  static Array ordered_like(const Dims& strides, const Shape& shape, DType dtype, Device device);
  /// Row-major elements in memory that stays its owner's.
  static Array borrowed(std::byte* data, const Shape& shape, DType dtype, Device device);
  /// Elements that start where `storage` does.
  static Array over(std::shared_ptr<Storage> storage, const Shape& shape, const Dims& strides,
                    DType dtype, Device device);
  /// Shape and strides alone, to work out views on.
  static Array without_data(const Shape& shape, const Dims& strides, DType dtype, Device device);

  /// False for a default-made array, which stands for an optional argument that was left out.
  explicit operator bool() const { return storage_ != nullptr; }

  /// The size of each dimension, and the elements between neighbours along it.
  const Shape& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  /// The same of one dimension; negative ones count from the back.
  std::int64_t size(int dim) const { return shape_[dim < 0 ? dim + rank() : dim]; }
  std::int64_t stride(int dim) const { return strides_[dim < 0 ? dim + rank() : dim]; }
  /// The number of dimensions, of elements, and of bytes that they would fill.
  int rank() const { return shape_.rank(); }
  std::int64_t numel() const { return shape_.numel(); }
  std::int64_t nbytes() const { return numel() * size_of(dtype_); }
  /// The type of the elements, where they live, and the block that holds them.
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const std::shared_ptr<Storage>& storage() const { return storage_; }
  /// The first element. Null for an array that was left out.
  template <class T = std::byte>
  T* data() const {
    return storage_ ? reinterpret_cast<T*>(storage_->data() + byte_offset_) : nullptr;
  }
  /// Whether it is row-major without gaps.
  bool is_contiguous() const;

  /// Views, as in PyTorch. Dimensions are taken as valid and counted from the front.
  Array as_strided(Shape shape, Dims strides, std::int64_t skipped_elements = 0) const;
  Array narrow(int dim, std::int64_t start, std::int64_t length, std::int64_t step = 1) const;
  Array crop(const Box& box) const;
  Array select(int dim, std::int64_t index) const;
  Array unsqueeze(int dim) const;
  Array permute(const Dims& dims) const;
  Array transpose(int dim0, int dim1) const;
  Array broadcast_to(const Shape& shape) const;
  /// Nothing if the strides do not allow it.
  std::optional<Array> view(const Shape& shape) const;
  /// The start of a contiguous array's bytes, as a row-major array of another dtype.
  Array reinterpret(DType dtype, const Shape& shape, std::int64_t skipped_bytes = 0) const;

 private:
  std::shared_ptr<Storage> storage_;
  std::int64_t byte_offset_ = 0;
  Shape shape_;
  Dims strides_;
  DType dtype_ = f32;
  Device device_ = Device::cpu;
};

/// The arrays of a call, in order.
using ArrayList = std::span<const Array* const>;

/// The strides of a row-major array without gaps.
Dims row_major_strides(const Shape& shape);

/// Strides that leave no gaps in `shape`, with its dimensions in the order that `strides` has.
Dims dense_strides_like(const Dims& strides, const Shape& shape);

/// Broadcasts `from`, converts its dtype and crosses devices as needed.
void copy(const Array& to, const Array& from);
/// Sets every element.
void fill(const Array& to, Scalar value);
/// A row-major copy, or `array` itself if it is row-major.
Array contiguous(const Array& array);
/// A row-major copy in `dtype`, or `array` itself if it has that dtype.
Array cast(const Array& array, DType dtype);
/// Reduces `in` along the dimensions where `out`, of the same rank, has size 1. A floating result
/// is divided by `divisor`.
void reduce_into(const Array& out, const Array& in, Reduce reduce, double divisor = 1);

/// Writes the one summary that stands for `parts`, which are stacked along their first dimension.
using Combine = std::function<void(const Array& merged, const Array& parts)>;

}  // namespace tessera
