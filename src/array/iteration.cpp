#include "src/array/iteration.h"

namespace tessera {

Iteration::Iteration(const Shape& shape) : rank_(std::max(shape.rank(), 1)) {
  sizes_[0] = 1;
  for (int dim = 0; dim < shape.rank(); ++dim) sizes_[dim] = shape[shape.rank() - 1 - dim];
}

Iteration Iteration::over_rows(std::initializer_list<const Array*> arrays, int dim) {
  const Shape& shape = (*arrays.begin())->shape();
  Iteration rows(shape);
  if (!shape.empty()) rows.sizes_[shape.rank() - 1 - dim] = 1;
  for (const Array* array : arrays) rows.add(*array);
  rows.simplify();
  return rows;
}

void Iteration::add(const Array& array) {
  PerDim& strides = strides_.emplace_back();
  for (int dim = 0; dim < rank_; ++dim) {
    const int own = array.rank() - 1 - dim;
    strides[dim] = own >= 0 && array.shape()[own] != 1 ? array.strides()[own] : 0;
  }
}

std::int64_t Iteration::add_index(int dim, const Shape& shape, const kernels::Window* window) {
  PerDim& strides = strides_.emplace_back();
  strides[0] = 0;
  const Shape& whole = window ? window->whole : shape;
  std::int64_t first = 0;
  std::int64_t flat_stride = 1;
  for (int own = shape.rank() - 1; own >= 0; --own) {
    const std::int64_t stride = dim == expr::kFlatIndex ? flat_stride : own == dim;
    strides[shape.rank() - 1 - own] = stride;
    if (window) first += window->start[own] * stride;
    flat_stride *= whole[own];
  }
  return first;
}

void Iteration::simplify() {
  int kept = 0;
  for (int dim = 0; dim < rank_; ++dim) {
    if (sizes_[dim] != 1) move_dim(kept++, dim);
  }
  rank_ = std::max(kept, 1);

  for (int next = 1; next < rank_; ++next) {
    for (int dim = next; dim > 0 && belongs_inside(dim, dim - 1); --dim) swap_dims(dim, dim - 1);
  }

  int last = 0;
  for (int dim = 1; dim < rank_; ++dim) {
    if (continues(dim, last)) {
      sizes_[last] *= sizes_[dim];
    } else {
      move_dim(++last, dim);
    }
  }
  rank_ = last + 1;
}

void Iteration::swap_dims(int a, int b) {
  std::swap(sizes_[a], sizes_[b]);
  for (PerDim& strides : strides_) std::swap(strides[a], strides[b]);
}

// An operand that is broadcast along either dimension has no say.
bool Iteration::belongs_inside(int dim, int other) const {
  for (const PerDim& strides : strides_) {
    if (strides[dim] != 0 && strides[other] != 0 && strides[dim] != strides[other]) {
      return strides[dim] < strides[other];
    }
  }
  return false;
}

bool Iteration::continues(int outer, int inner) const {
  for (const PerDim& strides : strides_) {
    if (strides[outer] != strides[inner] * sizes_[inner]) return false;
  }
  return true;
}

void Iteration::move_dim(int to, int from) {
  if (to == from) return;
  sizes_[to] = sizes_[from];
  for (PerDim& strides : strides_) strides[to] = strides[from];
}

}  // namespace tessera
