#include "src/ops/tall_qr.h"

#include "src/array/elementwise.h"
#include "src/array/kernels/factorization.h"
#include "src/dispatch/local_call.h"

namespace tessera {

Array by_columns(const Shape& shape, DType dtype, Device device) {
  return Array({shape[0], shape[2], shape[1]}, dtype, device).transpose(1, 2);
}

Array copy_by_columns(const Array& matrices) {
  Array packed = by_columns(matrices.shape(), accumulator_of(matrices.dtype()), matrices.device());
  copy(packed, matrices);
  return packed;
}

Reflectors::Reflectors(const Array& matrices)
    : matrices_(copy_by_columns(matrices)),
      scales_(by_columns({matrices.size(0), matrices.size(2), matrices.size(2)}, matrices_.dtype(),
                         matrices.device())) {
  if (matrices_.numel() > 0) kernels::householder(matrices_, scales_);
}

Array Reflectors::triangle() const {
  Array upper = by_columns(scales_.shape(), scales_.dtype(), scales_.device());
  const Array square = matrices_.narrow(1, 0, matrices_.size(2));
  evaluate({&upper}, {&square}, {}, upper.dtype(), [](const expr::Exprs& in) -> expr::Exprs {
    expr::Graph& graph = in[0].graph();
    return {where(graph.index(1) <= graph.index(2), in[0], 0)};
  });
  return upper;
}

Array Reflectors::times(const Array& top) const {
  Array out =
      by_columns({matrices_.size(0), matrices_.size(1), top.size(2)}, top.dtype(), top.device());
  if (out.numel() == 0) return out;
  // Without columns, Q is the identity and `top` is as tall.
  matrices_.numel() == 0 ? copy(out, top) : kernels::apply_reflectors(out, matrices_, scales_, top);
  return out;
}

TallQr::TallQr(const LocalCall& call, const Array& rows, int dim) : count_(rows.size(1)) {
  if (!call.merges()) {
    last_.emplace(rows);
    return;
  }
  const std::int64_t batch = rows.size(0);
  const std::int64_t n = rows.size(2);
  const DType dtype = accumulator_of(rows.dtype());
  if (count_ > n) own_.emplace(rows);
  count_ = std::min(count_, n);
  const Array summary = filled({batch, n, n}, 0, dtype, rows.device());
  copy(summary.narrow(1, 0, count_), own_ ? own_->triangle() : rows);
  const Array summaries = call.gather(summary);

  // The padding of short parts is left out: Q could put weight there, where no rank has rows.
  const std::vector<Box> parts = call.gathered_boxes("A");
  const Array stack({batch, std::ssize(parts) * n, n}, dtype, rows.device());
  std::int64_t height = 0;
  for (int i = 0; i < std::ssize(parts); ++i) {
    const std::int64_t count = std::min(parts[i].shape[dim], n);
    if (i == call.gathered_position()) first_ = height;
    copy(stack.narrow(1, height, count), summaries.select(0, i).narrow(1, 0, count));
    height += count;
  }
  last_.emplace(stack.narrow(1, 0, height));
}

Array TallQr::times(const Array& top) const {
  const Array share = last_->times(top).narrow(1, first_, count_);
  return own_ ? own_->times(share) : share;
}

}  // namespace tessera
