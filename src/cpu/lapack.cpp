#include <cblas.h>
#include <lapacke.h>
#include <tessera/error.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "src/array/backend.h"
#include "src/array/elementwise.h"
#include "src/array/kernels/factorization.h"
#include "src/cpu/gemm.h"
#include "src/cpu/threads.h"

namespace tessera::cpu {
namespace {

// OpenBLAS's own threads would fight the other ranks', and its bits depend on their number. Ours
// share out whole matrices instead. The program's own setting comes back afterwards.
template <class Body>
void for_each_matrix(const Array& matrices, const Body& body) {
  struct OneThread {
    int before = openblas_get_num_threads();
    OneThread() { openblas_set_num_threads(1); }
    ~OneThread() { openblas_set_num_threads(before); }
  } const alone;
  parallel_for(matrices.size(0), grain_for(64 * matrices.size(1) * matrices.size(2)),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t i = begin; i < end; ++i) body(i);
               });
}

template <class T>
T* matrix_at(const Array& matrices, std::int64_t index) {
  return matrix_of(matrices, 0, index).at<T>(0, 0);
}

template <class T, class Gesdd>
lapack_int workspace_size(Gesdd gesdd, int n, bool has_vectors) {
  T unused = 0;
  T wanted = 0;
  lapack_int no_integers = 0;
  gesdd(LAPACK_COL_MAJOR, has_vectors ? 'S' : 'N', n, n, &unused, n, &unused, &unused, n, &unused,
        n, &wanted, -1, &no_integers);
  // The size comes back as a float, which may have been rounded down.
  return static_cast<lapack_int>(wanted * 1.001) + 1;
}

// `vt` is v transposed. Returns whether it converged.
template <class T, class Gesdd>
bool factor(Gesdd gesdd, int n, lapack_int size, T* matrix, T* values, T* u, T* vt) {
  if (!std::all_of(matrix, matrix + std::int64_t{n} * n, [](T x) { return std::isfinite(x); })) {
    return false;
  }
  std::vector<lapack_int> integers(8 * n);
  std::vector<T> work(size);
  return gesdd(LAPACK_COL_MAJOR, u != nullptr ? 'S' : 'N', n, n, matrix, n, values, u, n, vt, n,
               work.data(), size, integers.data()) == 0;
}

void square_svd(const Array& matrices, const Array& values, const Array& u, const Array& v) {
  const std::int64_t n = matrices.size(1);
  // LAPACK counts its workspace, of some 4 n^2 elements, in 32 bits.
  require(n <= 20000, "the shorter side of a matrix may be 20000 at most on the CPU, got {}", n);
  const Array vt = v ? Array(v.shape(), v.dtype(), Device::cpu) : Array();
  std::atomic<bool> failed = false;
  const auto factor_all = [&]<class T>(T* all_values, auto gesdd) {
    const lapack_int size = workspace_size<T>(gesdd, n, static_cast<bool>(u));
    for_each_matrix(matrices, [&](std::int64_t i) {
      if (!factor(gesdd, n, size, matrix_at<T>(matrices, i), all_values + i * n, matrix_at<T>(u, i),
                  matrix_at<T>(vt, i))) {
        failed = true;
      }
    });
  };
  matrices.dtype() == f64 ? factor_all(values.data<double>(), LAPACKE_dgesdd_work)
                          : factor_all(values.data<float>(), LAPACKE_sgesdd_work);
  // The transpose packed by columns is v packed by rows.
  if (v) tessera::copy(v, vt);
  if (!failed) return;
  for (const Array* result : {&values, &u, &v}) {
    if (*result) fill(*result, NAN);
  }
  adopt_fault({Fault::no_convergence});
}

void solve_upper(const Array& sides, const Array& upper) {
  const std::int64_t n = sides.size(1);
  const auto solve_all = [&]<class T>(T one, auto trsm) {
    for_each_matrix(sides, [&](std::int64_t i) {
      trsm(CblasColMajor, CblasLeft, CblasUpper, CblasNoTrans, CblasNonUnit, n, sides.size(2), one,
           matrix_at<T>(upper, i), n, matrix_at<T>(sides, i), n);
    });
  };
  sides.dtype() == f64 ? solve_all(1.0, cblas_dtrsm) : solve_all(1.0F, cblas_strsm);
}

const bool registered = kernels::square_svd.implement(Device::cpu, square_svd) &&
                        kernels::solve_upper.implement(Device::cpu, solve_upper);

}  // namespace
}  // namespace tessera::cpu
