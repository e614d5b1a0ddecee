#pragma once

#include <optional>

#include "src/array/array.h"

// Local arrays here are batches of matrices, [batch, m, n].
namespace tessera {

class LocalCall;

// New and uninitialised, packed by columns as the kernels have them.
Array by_columns(const Shape& shape, DType dtype, Device device);

// A copy packed by columns, in the accumulator's dtype.
Array copy_by_columns(const Array& matrices);

// The QR factorization of matrices that one rank holds whole, with m >= n.
class Reflectors {
 public:
  explicit Reflectors(const Array& matrices);

  // R, [batch, n, n], packed by columns.
  Array triangle() const;
  // The square Q times `top` with zeros below it.
  Array times(const Array& top) const;

 private:
  Array matrices_;
  Array scales_;
};

// The same for matrices whose rows may be split between ranks (TSQR). Each rank factors its own
// rows; all exchange their triangles, and all factor the stack of those. The Gram matrix would
// square the condition number.
class TallQr {
 public:
  // `rows` are this rank's, which lie along `dim` of the call's argument `A`.
  TallQr(const LocalCall& call, const Array& rows, int dim);

  Array triangle() const { return last_->triangle(); }
  // This rank's rows of the product.
  Array times(const Array& top) const;

 private:
  // Absent without a split, and where a triangle would be no smaller than the rows themselves.
  std::optional<Reflectors> own_;
  std::optional<Reflectors> last_;
  // This rank's share of what `last_` factors.
  std::int64_t first_ = 0;
  std::int64_t count_ = 0;
};

}  // namespace tessera
