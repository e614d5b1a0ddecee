#pragma once

#include <tessera/tensor.h>

#include <optional>
#include <vector>

/// The parameter types of ops. Callers never name them: they convert from what one would pass,
/// and note the caller's line on the way.
namespace tessera {

/// A few tensors: the operands or the results of an op.
using Tensors = SmallVector<Tensor, 4>;

/// A tensor.
struct TensorArg {
  TensorArg(const Tensor& tensor, CallSite site = CallSite::here()) : tensor(tensor), site(site) {}

  const Tensor& tensor;
  CallSite site;
};

/// Tensors, in braces or in a vector.
struct TensorListArg {
  TensorListArg(std::vector<Tensor> tensors, CallSite site = CallSite::here())
      : tensors(std::move(tensors)), site(site) {}
  TensorListArg(std::initializer_list<Tensor> tensors, CallSite site = CallSite::here())
      : tensors(tensors), site(site) {}

  std::vector<Tensor> tensors;
  CallSite site;
};

/// A tensor or a number.
struct Operand {
  Operand() = default;
  Operand(Tensor tensor, CallSite site = CallSite::here())
      : tensor(std::move(tensor)), site(site) {}
  Operand(Scalar number) : number(number) {}
  template <class T>
  requires std::is_arithmetic_v<T> Operand(T number) : number(number) {}

  Tensor tensor;
  std::optional<Scalar> number;
  CallSite site;
};

/// One dimension, several in braces, or `std::nullopt` for all.
struct DimsArg {
  DimsArg(std::nullopt_t /*all*/) {}
  template <std::integral T>
  requires(!std::same_as<T, bool>) DimsArg(T dim) : dims(Dims{static_cast<std::int64_t>(dim)}) {}
  DimsArg(std::initializer_list<std::int64_t> dims) : dims(Dims(dims)) {}
  DimsArg(const std::vector<std::int64_t>& dims) : dims(Dims(dims)) {}
  DimsArg(Dims dims) : dims(std::move(dims)) {}

  std::optional<Dims> dims;
};

/// Where an op writes its result: `{.out = y}`, or for several `{.out = {values, indices}}`.
/// Each has the result's shape and keeps its own layout and dtype; the op returns it.
struct Out {
  Out() = default;
  Out(Tensor tensor) { tensors.push_back(std::move(tensor)); }
  Out(std::initializer_list<Tensor> tensors) : tensors(tensors) {}

  SmallVector<Tensor, 3> tensors;
};

/// The options of an op that has no others.
struct OutOptions {
  Out out = {};
};

/// The first member of options that could be mistaken for a list of dimensions, so that they can
/// be given only by name.
struct ByName {};

}  // namespace tessera
