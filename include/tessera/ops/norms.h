#pragma once

#include <tessera/arguments.h>

/// Norms of floating tensors, taken as vectors. The order may be any number: 0 counts the elements
/// that are not zero, and the infinities give the greatest and the least magnitude. Powers never
/// overflow or underflow on the way to a result that the dtype can hold.
namespace tessera {

struct VectorNormOptions {
  ByName by_name = {};
  /// Keeps the reduced dimensions, with size 1.
  bool keepdim = false;
  /// Converts the input to this first.
  std::optional<DType> dtype = {};
  Out out = {};
};

/// The norm over some dimensions or all. Over a sharded dimension it sends nothing and gives a
/// `NormPartial`, which stays pending through another norm of the same order.
Tensor vector_norm(TensorArg input, double ord = 2, const DimsArg& dim = std::nullopt,
                   const VectorNormOptions& options = {});
template <class = void>  // Loses the tie over a bare `{}`.
Tensor vector_norm(TensorArg input, double ord, const VectorNormOptions& options) {
  return vector_norm(input, ord, std::nullopt, options);
}
inline Tensor vector_norm(TensorArg input, const VectorNormOptions& options) {
  return vector_norm(input, 2, std::nullopt, options);
}

struct ForeachNormOptions {
  /// Converts the tensors to this first.
  std::optional<DType> dtype = {};
};

/// The norm of each tensor, replicated on its mesh. Those of one mesh share one collective.
std::vector<Tensor> foreach_norm(const TensorListArg& tensors, double ord = 2,
                                 const ForeachNormOptions& options = {});
inline std::vector<Tensor> foreach_norm(const TensorListArg& tensors,
                                        const ForeachNormOptions& options) {
  return foreach_norm(tensors, 2, options);
}

}  // namespace tessera
