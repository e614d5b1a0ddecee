#include "src/array/kernels/matmul.h"

#include "src/cpu/gemm.h"
#include "src/cpu/threads.h"

namespace tessera::cpu {
namespace {

void matmul(const kernels::Matmul& call) {
  const std::int64_t m = call.out.size(-2);
  const std::int64_t n = call.out.size(-1);
  const std::int64_t k = call.a.size(-1);
  const auto run = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      Matrix out = matrix_of(call.out, 0, i);
      out.column_stride = 1;
      multiply({out, matrix_of(call.a, 0, i), matrix_of(call.b, 0, i), m, n, k, call.alpha,
                matrix_of(call.addend, 0, i), call.beta},
               call.out.rank() == 2 ? call.epilogue : nullptr);
    }
  };
  if (call.out.rank() == 2) return run(0, 1);
  // A few large products share the threads more evenly one at a time.
  const std::int64_t batch = call.out.size(0);
  const std::int64_t grain = grain_for(m * n + m * k + k * n);
  if (grain == 1 && batch < 4 * thread_count()) return run(0, batch);
  parallel_for(batch, grain, run);
}

const bool registered = kernels::matmul.implement(Device::cpu, matmul);

}  // namespace
}  // namespace tessera::cpu
