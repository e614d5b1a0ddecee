#pragma once

#include <tessera/extend/array.h>

#include "src/array/kernel.h"

// The arrays of one call are all f32 or all f64, and none is empty. Matrices come in batches and
// are packed by columns, as LAPACK and cuSOLVER have them: [batch, m, n] has the strides
// [m * n, 1, m]. Signs are whatever the algorithm gives.
namespace tessera::kernels {

// Householder QR in place, like `geqrf`. The upper triangle of the first n rows of `matrices`
// [batch, m, n], where m >= n, becomes R. The rest of it, and `scales` [batch, n, n], stand for the
// orthogonal Q of m by m in a form that only this device's `apply_reflectors` reads.
inline constinit Kernel<const Array& /*matrices*/, const Array& /*scales*/> householder{
    "householder"};

// `out` [batch, m, p] becomes Q times `top` [batch, t, p] with m - t rows of zeros below it, like
// `ormqr`; t >= n. `top` may have any strides, broadcast ones too.
inline constinit Kernel<const Array& /*out*/, const Array& /*matrices*/, const Array& /*scales*/,
                        const Array& /*top*/>
    apply_reflectors{"apply_reflectors"};

// Square `matrices` [batch, n, n], which it may overwrite, as u diag(values) v^T. `values` is
// [batch, n], row-major and falling. `u` and `v` are [batch, n, n] and orthogonal whatever the
// rank, or both left out. A matrix that is not finite, or does not converge, gives
// `Fault::no_convergence`.
inline constinit Kernel<const Array& /*matrices*/, const Array& /*values*/, const Array& /*u*/,
                        const Array& /*v*/>
    square_svd{"square_svd"};

// Replaces `sides` [batch, n, p] by the x of `upper` x = `sides`, like `trsm`. Only the upper
// triangle of `upper` [batch, n, n] is read.
inline constinit Kernel<const Array& /*sides*/, const Array& /*upper*/> solve_upper{"solve_upper"};

}  // namespace tessera::kernels
