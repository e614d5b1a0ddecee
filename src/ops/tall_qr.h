#pragma once

#include <optional>
#include <vector>

#include "src/array/array.h"

// Local arrays here are batches of matrices, [batch, m, n].
namespace tessera {

class LocalCall;

// [..., m, n] as [batch, m, n].
Array as_batch(const Array& matrices);

// New and uninitialised, packed by columns as the kernels have them.
Array by_columns(const Shape& shape, DType dtype, Device device);

// A copy packed by columns, in the accumulator's dtype. Several batch dimensions become one.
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

// One level of TSQR: each chunk of rows is replaced by its triangle, which leaves R as it is.
class Shortening {
 public:
  Shortening(const Array& rows, std::int64_t chunk_height);

  // The triangles, and then the rows that fill no chunk.
  const Array& stack() const { return stack_; }
  // Turns a product with the stack's Q into the same with the Q of all the rows.
  void lengthen(const Array& out, const Array& product) const;

 private:
  std::int64_t count_;
  std::int64_t height_;
  Reflectors chunks_;
  Array stack_;
};

// The QR factorization of matrices whose rows may be split between ranks. Each rank shortens its
// own rows to a square; all exchange those, and all factor their stack. The Gram matrix would
// square the condition number.
class TallQr {
 public:
  // `rows` are this rank's, which lie along `dim` of the call's argument `A`. Q is square if it
  // `is_full`, which no split allows.
  TallQr(const LocalCall& call, const Array& rows, int dim, bool is_full);

  Array triangle() const { return last_->triangle(); }
  // Writes this rank's rows of Q times the square `top`.
  void multiply(const Array& out, const Array& top) const;

 private:
  Array exchange(const LocalCall& call, const Array& rows, int dim);

  std::vector<Shortening> levels_;
  std::optional<Reflectors> last_;
  // This rank's share of what `last_` factors.
  std::int64_t first_ = 0;
  std::int64_t count_ = 0;
};

}  // namespace tessera
