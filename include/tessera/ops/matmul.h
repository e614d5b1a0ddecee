#pragma once

#include <tessera/arguments.h>

/// Matrix products of tensors of one dtype. Batches, rows and columns split with no movement. A
/// split of the summed dimension sends nothing either: the result stays a pending sum, held in f32
/// for 16-bit floats.
namespace tessera {

/// The product over the last two dimensions, with the others broadcast. A vector stands for a row
/// on the left and for a column on the right, and the result lacks that dimension.
Tensor matmul(TensorArg input, const Tensor& other, const OutOptions& options = {});

/// `input` [..., in] times the transpose of `weight` [out, in], plus `bias` [out]. A bias
/// of one element broadcasts, and a weight [in] gives a result without the last dimension.
Tensor linear(TensorArg input, const Tensor& weight, const Tensor& bias = {},
              const OutOptions& options = {});
template <class = void>  // Loses the tie over a bare `{}`.
Tensor linear(TensorArg input, const Tensor& weight, const OutOptions& options) {
  return linear(input, weight, Tensor(), options);
}

struct AddmmOptions {
  /// With 0, `input` is not read, so its NaNs are ignored.
  Scalar beta = 1;
  Scalar alpha = 1;
  Out out = {};
};

/// `beta * input + alpha * matmul(mat1, mat2)` for two matrices, with `input` broadcast.
Tensor addmm(TensorArg input, const Tensor& mat1, const Tensor& mat2,
             const AddmmOptions& options = {});

}  // namespace tessera
