#include <tessera/error.h>
#include <tessera/extend/array.h>

#include <numeric>

namespace tessera {

Dims row_major_strides(const Shape& shape) {
  Dims strides(shape.size());
  std::int64_t step = 1;
  for (int dim = shape.rank() - 1; dim >= 0; --dim) {
    strides[dim] = step;
    step *= std::max<std::int64_t>(shape[dim], 1);
  }
  return strides;
}

Array::Array(const Shape& shape, DType dtype, Device device)
    : storage_(std::make_shared<Storage>(shape.numel() * size_of(dtype), device)),
      shape_(shape),
      strides_(row_major_strides(shape)),
      dtype_(dtype),
      device_(device) {}

Array Array::ordered_like(const Dims& strides, const Shape& shape, DType dtype, Device device) {
  Array array(shape, dtype, device);
  array.strides_ = dense_strides_like(strides, shape);
  return array;
}

Dims dense_strides_like(const Dims& strides, const Shape& shape) {
  // An insertion sort, in which a broadcast dimension has no opinion and keeps its place.
  Dims order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  for (int i = 1; i < order.rank(); ++i) {
    for (int moved = i, j = i - 1; j >= 0 && strides[order[moved]] != 0; --j) {
      if (strides[order[j]] == 0) continue;
      if (strides[order[j]] >= strides[order[moved]]) break;
      std::swap(order[j], order[moved]);
      moved = j;
    }
  }
  Dims dense(shape.size());
  std::int64_t step = 1;
  for (int i = order.rank() - 1; i >= 0; --i) {
    dense[order[i]] = step;
    step *= std::max<std::int64_t>(shape[order[i]], 1);
  }
  return dense;
}

Array Array::without_data(const Shape& shape, const Dims& strides, DType dtype, Device device) {
  Array array;
  array.shape_ = shape;
  array.strides_ = strides;
  array.dtype_ = dtype;
  array.device_ = device;
  return array;
}

Array Array::borrowed(std::byte* data, const Shape& shape, DType dtype, Device device) {
  return over(std::make_shared<Storage>(data, shape.numel() * size_of(dtype), device), shape,
              row_major_strides(shape), dtype, device);
}

Array Array::over(std::shared_ptr<Storage> storage, const Shape& shape, const Dims& strides,
                  DType dtype, Device device) {
  Array array = without_data(shape, strides, dtype, device);
  array.storage_ = std::move(storage);
  return array;
}

bool Array::is_contiguous() const {
  std::int64_t step = 1;
  for (int dim = rank() - 1; dim >= 0; --dim) {
    if (shape_[dim] != 1 && strides_[dim] != step) return numel() == 0;
    step *= shape_[dim];
  }
  return true;
}

Array Array::as_strided(Shape shape, Dims strides, std::int64_t skipped_elements) const {
  Array array;
  array.storage_ = storage_;
  array.byte_offset_ = byte_offset_ + skipped_elements * size_of(dtype_);
  array.shape_ = std::move(shape);
  array.strides_ = std::move(strides);
  array.dtype_ = dtype_;
  array.device_ = device_;
  return array;
}

Array Array::narrow(int dim, std::int64_t start, std::int64_t length, std::int64_t step) const {
  Array array = as_strided(shape_, strides_, length > 0 ? start * strides_[dim] : 0);
  array.shape_[dim] = length;
  if (length > 1) array.strides_[dim] *= step;
  return array;
}

Array Array::crop(const Box& box) const {
  const std::int64_t skipped =
      std::inner_product(box.start.begin(), box.start.end(), strides_.begin(), std::int64_t{0});
  return as_strided(box.shape, strides_, box.shape.numel() > 0 ? skipped : 0);
}

Array Array::select(int dim, std::int64_t index) const {
  Array array = narrow(dim, index, 1);
  array.shape_.erase(array.shape_.begin() + dim);
  array.strides_.erase(array.strides_.begin() + dim);
  return array;
}

Array Array::unsqueeze(int dim) const {
  Array array = *this;
  array.shape_.insert(array.shape_.begin() + dim, 1);
  array.strides_.insert(array.strides_.begin() + dim,
                        dim < rank() ? shape_[dim] * strides_[dim] : 1);
  return array;
}

Array Array::permute(const Dims& dims) const {
  Array array = *this;
  for (int dim = 0; dim < rank(); ++dim) {
    array.shape_[dim] = shape_[dims[dim]];
    array.strides_[dim] = strides_[dims[dim]];
  }
  return array;
}

Array Array::transpose(int dim0, int dim1) const {
  Array array = *this;
  if (dim0 != dim1) {
    std::swap(array.shape_[dim0], array.shape_[dim1]);
    std::swap(array.strides_[dim0], array.strides_[dim1]);
  }
  return array;
}

Array Array::broadcast_to(const Shape& shape) const {
  const int added = shape.rank() - rank();
  require(added >= 0, "shape {} does not broadcast to {}", shape_, shape);
  Dims strides(shape.size());
  for (int dim = 0; dim < rank(); ++dim) {
    const bool is_kept = shape_[dim] == shape[added + dim];
    require(is_kept || shape_[dim] == 1, "shape {} does not broadcast to {}", shape_, shape);
    if (is_kept) strides[added + dim] = strides_[dim];
  }
  return as_strided(shape, std::move(strides));
}

std::optional<Array> Array::view(const Shape& shape) const {
  if (is_contiguous()) return as_strided(shape, row_major_strides(shape));
  // From the back, each new dimension takes its elements from a run of evenly spaced ones.
  Dims strides(shape.size());
  std::int64_t run = 1;
  std::int64_t step = 1;
  int next = rank() - 1;
  for (int dim = shape.rank() - 1; dim >= 0; --dim) {
    for (; run % shape[dim] != 0; --next) {
      if (shape_[next] == 1) continue;
      if (run == 1) step = strides_[next];
      if (strides_[next] != step * run) return std::nullopt;
      run *= shape_[next];
    }
    strides[dim] = step;
    step *= shape[dim];
    run /= shape[dim];
  }
  return as_strided(shape, std::move(strides));
}

Array Array::reinterpret(DType dtype, const Shape& shape, std::int64_t skipped_bytes) const {
  Array array = as_strided(shape, row_major_strides(shape));
  array.byte_offset_ += skipped_bytes;
  array.dtype_ = dtype;
  return array;
}

}  // namespace tessera
