#include <cstring>

#include "src/array/kernels/factorization.h"
#include "src/cpu/reflections.h"
#include "src/cpu/threads.h"

// Recursive Householder QR, which spends nearly all its time in products. `scales` holds the upper
// triangular T of Q = I - V T V^T. Matrices are packed by columns, so each `Matrix` here is the
// transpose of the one that it is named after, and has dense rows.
namespace tessera::cpu {
namespace {

constexpr std::int64_t kFewColumns = 8;

Matrix columns_of(const Array& matrices, std::int64_t index) {
  return {matrix_of(matrices, 0, index).data, matrices.dtype(), matrices.size(1)};
}

void clear(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
  for (std::int64_t row = 0; row < rows; ++row) {
    std::memset(matrix.at(row, 0), 0, columns * size_of(matrix.dtype));
  }
}

// As `reflect_columns`, for any number. The lower triangle of `t` must be zero.
void factor(const Matrix& v, std::int64_t count, std::int64_t length, const Matrix& r,
            const Matrix& t) {
  if (count <= kFewColumns) return reflect_columns(v, count, length, r, t);
  // Whole cache lines on the left keep the right half's columns aligned.
  const std::int64_t unit = count > 16 ? 16 : kFewColumns;
  const std::int64_t left = (count / 2 + unit - 1) / unit * unit;
  const std::int64_t right = count - left;
  factor(v, left, length, r, t);

  const Buffer first(right, left, v.dtype);
  const Buffer second(right, left, v.dtype);
  const Matrix rest = v.from(left, 0);
  multiply({first.matrix, rest, v.transposed(), right, left, length});
  multiply({second.matrix, first.matrix, t.transposed(), right, left, left});
  multiply({rest, second.matrix, v, right, length, left, -1, rest});
  pack(r.from(left, 0), rest, right, left);
  clear(rest, right, left);

  factor(v.from(left, left), right, length - left, r.from(left, left), t.from(left, left));
  multiply(
      {first.matrix, v.from(left, left), v.from(0, left).transposed(), right, left, length - left});
  multiply({second.matrix, first.matrix, t, right, left, left});
  multiply({t.from(left, 0), t.from(left, left), second.matrix, right, left, right, -1});
}

template <class Body>
void for_each_matrix(const Array& matrices, const Body& body) {
  parallel_for(matrices.size(0), grain_for(8 * matrices.size(1) * matrices.size(2)),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t i = begin; i < end; ++i) body(i);
               });
}

void householder(const Array& matrices, const Array& scales) {
  const std::int64_t n = matrices.size(2);
  for_each_matrix(matrices, [&](std::int64_t i) {
    const Matrix v = columns_of(matrices, i);
    const Matrix t = columns_of(scales, i);
    const Buffer r(n, n, v.dtype);
    clear(t, n, n);
    factor(v, n, matrices.size(1), r.matrix, t);
    for (std::int64_t j = 0; j < n; ++j) pack(v.from(j, 0), r.matrix.from(j, 0), 1, j + 1);
  });
}

void apply_reflectors(const Array& out, const Array& matrices, const Array& scales,
                      const Array& top) {
  const std::int64_t m = matrices.size(1);
  const std::int64_t n = matrices.size(2);
  const std::int64_t height = top.size(1);
  const std::int64_t p = top.size(2);
  const DType dtype = out.dtype();
  for_each_matrix(out, [&](std::int64_t i) {
    // The first rows of V, without the R that shares them.
    const Matrix v = columns_of(matrices, i);
    const Buffer head(n, height, dtype);
    pack(head.matrix, v, n, height);
    for (std::int64_t j = 0; j < n; ++j) {
      clear(head.matrix.from(j, 0), 1, j);
      dtype == f64 ? *head.matrix.at<double>(j, j) = 1 : *head.matrix.at<float>(j, j) = 1;
    }

    const Matrix x = matrix_of(top, 0, i).transposed();
    const Matrix y = columns_of(out, i);
    const Buffer first(p, n, dtype);
    const Buffer second(p, n, dtype);
    multiply({first.matrix, x, head.matrix.transposed(), p, n, height});
    multiply({second.matrix, first.matrix, columns_of(scales, i), p, n, n});
    multiply({y, second.matrix, head.matrix, p, height, n, -1, x});
    if (height == m) return;
    multiply({y.from(0, height), second.matrix, v.from(0, height), p, m - height, n, -1});
  });
}

const bool registered = kernels::householder.implement(Device::cpu, householder) &&
                        kernels::apply_reflectors.implement(Device::cpu, apply_reflectors);

}  // namespace
}  // namespace tessera::cpu
