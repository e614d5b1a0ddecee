#include "src/ops/products.h"

#include "src/array/elementwise.h"
#include "src/array/kernels/matmul.h"

namespace tessera {
namespace {

using expr::Exprs;

// Fewer multiply-adds than this cost less than a call of their own.
constexpr std::int64_t kWorthACall = 1 << 18;

// Integers, and sums over nothing.
void multiply_by_folding(const Array& out, const Array& a, const Array& b, const Blend& blend) {
  const int rank = out.rank();
  const DType compute = accumulator_of(out.dtype());
  const Array rows = a.unsqueeze(rank - 1);
  const Array columns = b.transpose(rank - 2, rank - 1).unsqueeze(rank - 2);
  evaluate_reduced(out.unsqueeze(rank), Reduce::sum, {&rows, &columns}, {}, compute,
                   [](const Exprs& in) -> Exprs { return {in[0] * in[1]}; });
  if (blend.addend != nullptr) {
    evaluate({&out}, {&out, blend.addend}, {blend.alpha, blend.beta}, compute,
             [](const Exprs& in) -> Exprs { return {in[0] * in[2] + in[1] * in[3]}; });
  } else if (blend.alpha.as<double>() != 1) {
    evaluate({&out}, {&out}, {blend.alpha}, compute,
             [](const Exprs& in) -> Exprs { return {in[0] * in[1]}; });
  }
}

// All three have rank 2, or all rank 3.
void multiply_matrices(const Array& out, const Array& a, const Array& b, const Blend& blend) {
  if (!is_floating(a.dtype()) || a.size(-1) == 0) return multiply_by_folding(out, a, b, blend);
  static const Array none;
  kernels::matmul({out, a, b, blend.addend != nullptr ? *blend.addend : none,
                   blend.alpha.as<double>(), blend.beta.as<double>(), blend.epilogue});
}

Array with_batch_of(const Array& out, const Array& matrices) {
  Shape shape = out.shape();
  shape[out.rank() - 2] = matrices.size(-2);
  shape.back() = matrices.size(-1);
  return matrices.broadcast_to(shape);
}

}  // namespace

void multiply_into(const Array& out, const Array& a, const Array& b, const Blend& blend) {
  if (out.numel() == 0) return;
  if (out.rank() == 2) return multiply_matrices(out, a, b, blend);
  const std::int64_t m = out.size(-2);
  const std::int64_t n = out.size(-1);
  const std::int64_t k = a.size(-1);
  const std::int64_t count = out.numel() / (m * n);

  // One matrix on the right makes a single tall product.
  const bool adds_rows = blend.addend != nullptr && blend.addend->rank() > 1;
  if (k > 0 && b.numel() == k * n && !adds_rows) {
    return multiply_matrices(reshape(out, {count * m, n}), reshape(a, {count * m, k}),
                             reshape(b, {k, n}), blend);
  }

  const Array all_a = with_batch_of(out, a);
  const Array all_b = with_batch_of(out, b);
  const bool needs_copy = !all_a.view({count, m, k}) || !all_b.view({count, k, n});
  if (needs_copy && out.numel() / out.size(0) * k >= kWorthACall) {
    for (std::int64_t i = 0; i < out.size(0); ++i) {
      multiply_into(out.select(0, i), all_a.select(0, i), all_b.select(0, i),
                    {blend.addend, blend.alpha, blend.beta});
    }
    return;
  }
  multiply_matrices(reshape(out, {count, m, n}), reshape(all_a, {count, m, k}),
                    reshape(all_b, {count, k, n}), blend);
}

}  // namespace tessera
