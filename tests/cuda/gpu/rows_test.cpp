#include <cmath>

#include "src/array/kernels/losses.h"
#include "src/array/kernels/normalization.h"
#include "src/array/kernels/softmax.h"
#include "tests/cuda/gpu/compare.h"

namespace tessera::test {
namespace {

using kernels::Phase;
using kernels::Summary;

// Arrays here are [outer, length, inner].
kernels::Rows rows_of(const Array& array) { return {array.size(0), array.size(1), array.size(2)}; }

kernels::RowData data_of(const Array& array) {
  return {array.data(), array.dtype(), array.stride(0), array.stride(1), array.stride(2)};
}

Array summary_for(const Array& array, std::int64_t fields) {
  return {{fields, rows_of(array).count()}, accumulator_of(array.dtype()), array.device()};
}

struct Case {
  Shape shape;
  DType dtype;
};

// Rows that a thread, a warp, a block and several blocks hold; dense, ragged and interleaved.
Case any_case() {
  return GENERATE(Case{{70, 8, 1}, f32}, Case{{5, 768, 1}, f32}, Case{{0, 8, 1}, f32},
                  Case{{3, 0, 1}, f32}, Case{{2, 17001, 1}, f32}, Case{{9, 200, 1}, bf16},
                  Case{{3, 8200, 1}, bf16}, Case{{2, 150, 19}, f64});
}

}  // namespace

TEST_CASE("softmax and its gradient give the CPU's rows and summaries", "[kernels]") {
  const Case given = any_case();
  const bool is_log = given.shape[0] % 2 == 0;
  CAPTURE(given.shape, given.dtype);
  check_like_cpu(
      [&](Inputs& any) {
        // Integers keep the gradient's long sums, which cancel, exact.
        const Array x = any.integers(given.shape, -9, 1, given.dtype),
                    grad = any.integers(given.shape, -2, 3, given.dtype);
        const Array y = any.empty(given.shape, given.dtype),
                    dx = any.empty(given.shape, given.dtype);
        const Array summary = summary_for(x, 2), sums = summary_for(x, 1);
        kernels::softmax({rows_of(x), Phase::both, summary, data_of(x), data_of(y), is_log});
        kernels::softmax_backward(
            {rows_of(x), Phase::both, sums, data_of(x), data_of(grad), data_of(dx), is_log});
        return Arrays{y, summary, dx, sums};
      },
      256);
}

TEST_CASE("softmax of split rows meets infinity and NaN as on the CPU", "[kernels]") {
  check_like_cpu([](Inputs& any) {
    const double inf = INFINITY;
    const Array x =
        any.of({1, 2, 3, 4, -inf, -inf, 0, 1, -inf, -inf, -inf, -inf, 1, inf, 2, inf, 1, 2, NAN, 3},
               {5, 4, 1});
    const Array parts = any.empty({3, 2, 5}), merged = any.empty({2, 5}), y = any.empty(x.shape());
    for (const int part : {0, 1, 2}) {
      const Array piece = x.narrow(1, 2 * part, part < 2 ? 2 : 0);
      kernels::softmax({rows_of(piece), Phase::summarize, parts.select(0, part), data_of(piece)});
    }
    kernels::merge_rows(merged, parts, Summary::exponentials);
    kernels::softmax({rows_of(x), Phase::finish, merged, data_of(x), data_of(y)});
    return Arrays{parts, merged, y};
  });
}

TEST_CASE("norms and their gradients give the CPU's rows and summaries", "[kernels]") {
  const Case given = any_case();
  const bool centers = given.dtype != bf16;
  CAPTURE(given.shape, given.dtype);
  check_like_cpu(
      [&](Inputs& any) {
        const Array x = any.normal(given.shape, given.dtype),
                    grad = any.normal(given.shape, given.dtype);
        const Array y = any.empty(given.shape, given.dtype),
                    dx = any.empty(given.shape, given.dtype);
        const Array moments = summary_for(x, 3), sums = summary_for(x, 2);
        const auto column = [&] { return any.normal({given.shape[1]}, moments.dtype()); };
        const Array weight = column(), bias = centers ? column() : Array();
        const Array weight_grad = column(), bias_grad = column();
        kernels::normalize({rows_of(x), Phase::both, moments, data_of(x), data_of(y), weight, bias,
                            1e-5, centers});
        kernels::normalize_backward({rows_of(x), Phase::both, sums, moments, data_of(x),
                                     data_of(grad), data_of(dx), weight, weight_grad, bias_grad,
                                     1e-5, centers});
        return Arrays{y, moments, dx, sums, weight_grad, bias_grad};
      },
      256);
}

TEST_CASE("a norm's parameter gradients sum over many rows", "[kernels]") {
  check_like_cpu([](Inputs& any) {
    const Array x = any.normal({131075, 4, 1}), grad = any.integers(x.shape(), 0, 3, f32);
    const Array dx = any.empty(x.shape()), moments = summary_for(x, 3), bias_grad = any.empty({4});
    kernels::normalize({rows_of(x), Phase::summarize, moments, data_of(x), {}, {}, {}});
    kernels::normalize_backward({rows_of(x),
                                 Phase::both,
                                 summary_for(x, 2),
                                 moments,
                                 data_of(x),
                                 data_of(grad),
                                 data_of(dx),
                                 {},
                                 {},
                                 bias_grad,
                                 1});
    return Arrays{dx, bias_grad};
  });
}

TEST_CASE("moments stay accurate where the mean dwarfs the deviations", "[kernels]") {
  check_like_cpu(
      [](Inputs& any) {
        const Array x = any.integers({3, 1000, 1}, 1000000, 1000009, f32),
                    moments = summary_for(x, 3);
        kernels::normalize({rows_of(x), Phase::summarize, moments, data_of(x), {}, {}, {}});
        return Arrays{moments};
      },
      1024);
}

TEST_CASE("targets are picked and placed where they are held", "[kernels]") {
  const double last = GENERATE(4, 9, -1);
  check_like_cpu(
      [&](Inputs& any) {
        const Array x = any.normal({2, 4, 3}, bf16), summary = summary_for(x, 3);
        const Array indices = any.of({0, 2, 5, -100, 8, last}, {6}, i64);
        const kernels::Targets targets{indices, 2, 9, -100};
        kernels::pick_targets({rows_of(x), summary, data_of(x), targets, any.normal({4})});
        kernels::place_targets({rows_of(x), any.normal({6}), data_of(x), targets});
        return Arrays{summary, x};
      },
      0);
}

}  // namespace tessera::test
