#pragma once

#include <tessera/extend/array.h>
#include <tessera/small_vector.h>

#include "src/array/kernels/elementwise.h"

namespace tessera {

// One walk over a shape that several strided operands share, on any device. Dimension 0 is the
// innermost. Strides and offsets count elements.
class Iteration {
 public:
  // Kernels may view a tensor with a dimension or two more.
  static constexpr int kMaxDims = kMaxRank + 2;

  explicit Iteration(const Shape& shape);

  // The first elements of the rows along `dim` of the first array. The others broadcast to it, but
  // for their size along `dim`; those that were left out stay at offset 0. It is simplified.
  //
  //   const Iteration rows = Iteration::over_rows({&in, &out}, dim);
  //   for (int64_t row = 0; row < rows.count(); ++row) use(in.data<T>() + rows.offset(0, row));
  static Iteration over_rows(std::initializer_list<const Array*> arrays, int dim);

  // Adds an operand that broadcasts to the shape. Operands are numbered from 0 as they are added.
  void add(const Array& array);
  // Adds an operand whose offset, plus the number returned, is `Prim::index` of `dim`. `shape` is
  // the one that the walk was made from.
  std::int64_t add_index(int dim, const Shape& shape, const kernels::Window* window);

  // Drops dimensions of size 1, sorts the rest by stride and merges those that every operand steps
  // through evenly. Earlier operands decide the order. At least one dimension remains. Call it
  // once, after adding the operands.
  void simplify();

  int rank() const { return rank_; }
  int operands() const { return static_cast<int>(strides_.size()); }
  // Past the last dimension, sizes are 1 and strides 0.
  std::int64_t size(int dim) const { return dim < rank_ ? sizes_[dim] : 1; }
  std::int64_t stride(int operand, int dim) const {
    return dim < rank_ ? strides_[operand][dim] : 0;
  }
  // Changes the order of the walk.
  void swap_dims(int a, int b);

  // The number of positions in the dimensions from `first_dim` on,
  std::int64_t count(int first_dim = 0) const {
    std::int64_t product = 1;
    for (int dim = first_dim; dim < rank_; ++dim) product *= sizes_[dim];
    return product;
  }
  // and where an operand stands at one of them.
  std::int64_t offset(int operand, std::int64_t position, int first_dim = 0) const {
    std::int64_t sum = 0;
    for (int dim = first_dim; dim + 1 < rank_; ++dim) {
      sum += position % sizes_[dim] * strides_[operand][dim];
      position /= sizes_[dim];
    }
    return sum + position * strides_[operand][rank_ - 1];
  }

 private:
  // Left uninitialised: a small op cannot afford to clear it.
  struct PerDim {
    PerDim() {}  // NOLINT(modernize-use-equals-default)
    std::int64_t& operator[](int dim) { return values[dim]; }
    std::int64_t operator[](int dim) const { return values[dim]; }

    std::int64_t values[kMaxDims];
  };

  bool belongs_inside(int dim, int other) const;
  bool continues(int outer, int inner) const;
  void move_dim(int to, int from);

  int rank_;
  PerDim sizes_;
  SmallVector<PerDim, 12> strides_;
};

}  // namespace tessera
