#pragma once

#include <tessera/arguments.h>
#include <tessera/random.h>

#include <span>

/// New tensors. With a layout each rank makes only its own part; without one the tensor is plain.
namespace tessera {

struct FactoryOptions {
  /// By default f32; for `full`, `arange` and `tensor`, what suits the values.
  std::optional<DType> dtype = {};
  /// Of a plain tensor, by default `default_device()`. Other tensors are where their mesh is.
  std::optional<Device> device = {};
  bool requires_grad = false;
  /// Of random factories, by default `mesh_generator()` or `plain_generator()`.
  Generator* generator = nullptr;
};

/// Uninitialised.
Tensor empty(const Shape& shape, const Layout& layout, const FactoryOptions& options = {});
Tensor empty(const Shape& shape, const FactoryOptions& options = {});

/// Every element `value`.
Tensor full(const Shape& shape, Scalar value, const Layout& layout,
            const FactoryOptions& options = {});
Tensor full(const Shape& shape, Scalar value, const FactoryOptions& options = {});

/// Every element 0.
Tensor zeros(const Shape& shape, const Layout& layout, const FactoryOptions& options = {});
Tensor zeros(const Shape& shape, const FactoryOptions& options = {});

/// Every element 1.
Tensor ones(const Shape& shape, const Layout& layout, const FactoryOptions& options = {});
Tensor ones(const Shape& shape, const FactoryOptions& options = {});

/// Uniform in [0, 1).
Tensor rand(const Shape& shape, const Layout& layout, const FactoryOptions& options = {});
Tensor rand(const Shape& shape, const FactoryOptions& options = {});

/// Standard normal.
Tensor randn(const Shape& shape, const Layout& layout, const FactoryOptions& options = {});
Tensor randn(const Shape& shape, const FactoryOptions& options = {});

/// Uniform integers in [low, high), by default i64. The range spans at most 2^53.
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, const Layout& layout,
               const FactoryOptions& options = {});
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape,
               const FactoryOptions& options = {});

/// The same in [0, high).
inline Tensor randint(std::int64_t high, const Shape& shape, const Layout& layout,
                      const FactoryOptions& options = {}) {
  return randint(0, high, shape, layout, options);
}
inline Tensor randint(std::int64_t high, const Shape& shape, const FactoryOptions& options = {}) {
  return randint(0, high, shape, options);
}

/// `start`, `start + step` and so on, short of `end`.
Tensor arange(Scalar start, Scalar end, Scalar step, const Layout& layout,
              const FactoryOptions& options = {});
Tensor arange(Scalar start, Scalar end, Scalar step = 1, const FactoryOptions& options = {});
inline Tensor arange(Scalar start, Scalar end, const Layout& layout,
                     const FactoryOptions& options = {}) {
  return arange(start, end, 1, layout, options);
}
inline Tensor arange(Scalar start, Scalar end, const FactoryOptions& options) {
  return arange(start, end, 1, options);
}
/// 0, 1 and so on, short of `end`.
Tensor arange(Scalar end, const Layout& layout, const FactoryOptions& options = {});
Tensor arange(Scalar end, const FactoryOptions& options = {});

/// The identity matrix of size `n`.
Tensor eye(std::int64_t n, const Layout& layout, const FactoryOptions& options = {});
Tensor eye(std::int64_t n, const FactoryOptions& options = {});

/// The same factories with the shape, dtype, device and layout of `other`, pending axes replicated.
Tensor empty_like(const Tensor& other, const FactoryOptions& options = {});
Tensor full_like(const Tensor& other, Scalar value, const FactoryOptions& options = {});
Tensor zeros_like(const Tensor& other, const FactoryOptions& options = {});
Tensor ones_like(const Tensor& other, const FactoryOptions& options = {});
Tensor rand_like(const Tensor& other, const FactoryOptions& options = {});
Tensor randn_like(const Tensor& other, const FactoryOptions& options = {});

/// A plain copy of row-major elements of `dtype`, given as bytes.
Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype,
                  const FactoryOptions& options = {});

/// A plain copy of row-major `values`, by default in the dtype of `T`.
template <Element T>
Tensor tensor(const std::vector<T>& values, const Shape& shape,
              const FactoryOptions& options = {}) {
  if constexpr (std::is_same_v<T, bool>) {
    const std::vector<char> bytes(values.begin(), values.end());
    return from_bytes(std::as_bytes(std::span(bytes)), shape, boolean, options);
  } else {
    return from_bytes(std::as_bytes(std::span(values)), shape, dtype_of<T>(), options);
  }
}

/// A plain copy of `values`, in one dimension.
template <Element T>
Tensor tensor(const std::vector<T>& values) {
  return tensor(values, Shape{std::ssize(values)});
}

namespace detail {
// Integer literals make i64, as in PyTorch.
template <class T>
using Literal = std::conditional_t<std::is_same_v<T, int>, std::int64_t, T>;
}  // namespace detail

/// A plain 0-d tensor: `tensor(2.5f)`. A `float` gives f32, a `double` f64 and an `int` i64.
template <Element T>
Tensor tensor(T value, const FactoryOptions& options = {}) {
  return tensor(std::vector<detail::Literal<T>>{value}, Shape{}, options);
}

/// A plain vector: `tensor({3.0f, 4.0f})`.
template <Element T>
Tensor tensor(std::initializer_list<T> values, const FactoryOptions& options = {}) {
  return tensor(std::vector<detail::Literal<T>>(values.begin(), values.end()),
                Shape{std::ssize(values)}, options);
}

/// A plain matrix: `tensor({{1, 2}, {3, 4}})`.
template <Element T>
Tensor tensor(std::initializer_list<std::initializer_list<T>> rows,
              const FactoryOptions& options = {}) {
  const std::int64_t columns = rows.size() == 0 ? 0 : std::ssize(*rows.begin());
  std::vector<detail::Literal<T>> values;
  for (const auto& row : rows) {
    require(std::ssize(row) == columns, "tensor: rows of {} and {} values do not make a matrix",
            columns, row.size());
    values.insert(values.end(), row.begin(), row.end());
  }
  return tensor(values, Shape{std::ssize(rows), columns}, options);
}

}  // namespace tessera
