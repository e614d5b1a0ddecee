#pragma once

#include <tessera/extend/op.h>

#include <functional>
#include <memory>
#include <vector>

namespace tessera {

/// A user's type that holds inner tensors and a context of its own, and can stand as a `Tensor`.
class Wrapper {
 public:
  /// What it looks like from outside.
  struct Outer {
    Shape shape;
    DType dtype = f32;
    Layout layout = {};
    /// As on one rank; none for row-major.
    Dims strides = {};
  };

  virtual ~Wrapper() = default;

  /// Worked out from the inner tensors and the context. The device is that of the first inner one.
  virtual Outer outer() const = 0;
  /// The inner tensors, at least one.
  virtual std::vector<Tensor> flatten() const = 0;
  /// A wrapper with the same context and other inner tensors.
  virtual std::shared_ptr<Wrapper> unflatten(std::vector<Tensor> inner) const = 0;
  /// The ordinary tensor that it stands for, for reading and for ops that it does not handle.
  virtual Tensor materialize() const = 0;

  /// Gets each call in which it is the first wrapper, after the modes. That includes
  /// `redistribute(Tensor input, Like like)`. By default it runs the op on what the wrappers stand
  /// for, and refuses to write to one. A view that does not share the inner tensors' memory refuses
  /// writes.
  virtual Tensors on_op(Call& call) const;
};

/// The tensor that `wrapper` stands as.
Tensor wrap(std::shared_ptr<Wrapper> wrapper);

/// The wrapper behind a tensor, or null for an ordinary or undefined one.
Wrapper* wrapper_of(const Tensor& tensor);

/// The same, if it is a `T`.
template <class T>
T* wrapper_of(const Tensor& tensor) {
  return dynamic_cast<T*>(wrapper_of(tensor));
}

/// The same wrapper around `function` of each inner tensor. Throws if that changes the outer shape
/// or strides.
Tensor map_inner(const Tensor& tensor, const std::function<Tensor(const Tensor&)>& function);

}  // namespace tessera
