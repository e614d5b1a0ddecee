#pragma once

#include <tessera/arguments.h>

#include <string_view>

/// Factorizations of the floating matrices in a tensor's last two dimensions. Batches split with no
/// movement. A matrix that is split along its longer side needs one collective, whose size depends
/// on the shorter side alone, and its long factor stays split.
///
/// Signs are fixed, so the factors do not depend on the layout wherever they are unique up to sign:
/// not so for repeated singular values, nor beyond a matrix's rank. Below, k = min(m, n).
namespace tessera {

struct SvdOptions {
  /// Completes `U` and `Vh` to square matrices, which gathers `A`. Gradients ignore the added
  /// vectors. A long matrix is refused, since its full factor would dwarf it.
  bool full_matrices = true;
  Out out = {};
};

struct SvdResult {
  Tensor U;   ///< [..., m, k]
  Tensor S;   ///< [..., k], falling
  Tensor Vh;  ///< [..., k, n]
};

/// `A = U diag(S) Vh`, with orthonormal columns in `U` and rows in `Vh`. `A` must be finite.
SvdResult svd(TensorArg A, const SvdOptions& options = {});

/// The `S` of `svd` alone.
Tensor svdvals(TensorArg A, const OutOptions& options = {});

struct QrOptions {
  /// `reduced`; `complete`, which makes `Q` square as `full_matrices` does `U`; or `r`, which
  /// leaves `Q` empty.
  std::string_view mode = "reduced";
  Out out = {};
};

struct QrResult {
  Tensor Q;  ///< [..., m, k]
  Tensor R;  ///< [..., k, n]
};

/// `A = Q R`, with orthonormal columns in `Q`. `R` is upper triangular, and its diagonal is never
/// negative. The gradient needs the first k columns of `A` to be independent.
QrResult qr(TensorArg A, const QrOptions& options = {});

}  // namespace tessera
