#include "src/verify/factorizations.h"

#include <cmath>

namespace tessera::verify {
namespace {

using Index = std::int64_t;

// A batch of matrices.
struct Matrices {
  explicit Matrices(const Values& values)
      : values(values), rows(values.shape[values.shape.rank() - 2]), columns(values.shape.back()) {}

  double operator()(Index batch, Index row, Index column) const {
    return values.reals[(batch * rows + row) * columns + column];
  }

  const Values& values;
  Index rows;
  Index columns;
};

// A batch like `like`, of matrices whose elements are `element(batch, row, column)`.
template <class Element>
Values tabulate(const Matrices& like, Index rows, Index columns, const Element& element) {
  Shape shape = like.values.shape;
  shape[shape.rank() - 2] = rows;
  shape.back() = columns;
  Values result = zero_values(shape, like.values.dtype);
  for (Index i = 0; i < shape.numel(); ++i) {
    result.reals[i] = element(i / (rows * columns), i / columns % rows, i % columns);
  }
  return result;
}

template <class Term>
double sum_of(Index count, const Term& term) {
  double sum = 0;
  for (Index i = 0; i < count; ++i) sum += term(i);
  return sum;
}

Values transposed(const Matrices& m) {
  return tabulate(m, m.columns, m.rows, [&](Index b, Index i, Index j) { return m(b, j, i); });
}

void expect_orthonormal_columns(std::string_view what, const Values& values,
                                const Tolerance& tolerance) {
  const Matrices m(values);
  const Values gram = tabulate(m, m.columns, m.columns, [&](Index b, Index i, Index j) {
    return sum_of(m.rows, [&](Index k) { return m(b, k, i) * m(b, k, j); });
  });
  const Values identity = tabulate(
      m, m.columns, m.columns, [](Index /*batch*/, Index i, Index j) { return i == j ? 1 : 0; });
  expect_close(what, gram, identity, {0, tolerance.relative_for(values.dtype)});
}

Values diagonal_magnitudes(const Matrices& m) {
  return tabulate(m, 1, std::min(m.rows, m.columns),
                  [&](Index b, Index /*row*/, Index i) { return std::abs(m(b, i, i)); });
}

}  // namespace

void expect_svd_of(const Values& matrix, const std::vector<Values>& got,
                   const std::vector<Values>& want, const Tolerance& tolerance) {
  expect_same_type("U", got[0], want[0]);
  expect_close("S", got[1], want[1], tolerance);
  expect_same_type("Vh", got[2], want[2]);
  const Matrices a(matrix), u(got[0]), vh(got[2]);
  const Index count = std::min(a.rows, a.columns);
  const Values product = tabulate(a, a.rows, a.columns, [&](Index b, Index i, Index j) {
    return sum_of(count,
                  [&](Index k) { return u(b, i, k) * got[1].reals[b * count + k] * vh(b, k, j); });
  });
  expect_close("U diag(S) Vh", product, matrix, tolerance);
  expect_orthonormal_columns("U^T U", got[0], tolerance);
  expect_orthonormal_columns("Vh Vh^T", transposed(vh), tolerance);
}

void expect_qr_of(const Values& matrix, const std::vector<Values>& got,
                  const std::vector<Values>& want, const Tolerance& tolerance) {
  expect_same_type("Q", got[0], want[0]);
  expect_same_type("R", got[1], want[1]);
  require(got[0].shape.rank() == matrix.shape.rank(), "the check 'qr' needs a mode that gives Q");
  const Matrices a(matrix), q(got[0]), r(got[1]);
  expect_close("|diag R|", diagonal_magnitudes(r), diagonal_magnitudes(Matrices(want[1])),
               tolerance);
  const Values product = tabulate(a, a.rows, a.columns, [&](Index b, Index i, Index j) {
    return sum_of(r.rows, [&](Index k) { return q(b, i, k) * r(b, k, j); });
  });
  expect_close("Q R", product, matrix, tolerance);
  const Values upper = tabulate(r, r.rows, r.columns,
                                [&](Index b, Index i, Index j) { return i <= j ? r(b, i, j) : 0; });
  expect_close("R", got[1], upper, tolerance);
  expect_orthonormal_columns("Q^T Q", got[0], tolerance);
}

}  // namespace tessera::verify
