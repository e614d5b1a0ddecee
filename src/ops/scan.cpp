#include "src/array/kernels/scan.h"

#include <tessera/ops/scan.h>

#include "src/array/elementwise.h"
#include "src/dispatch/backward.h"
#include "src/dispatch/local_call.h"

namespace tessera {
namespace {

using expr::Exprs;

// The sum of the parts of each row that the scan passes before it reaches this rank's.
Array carry_from_others(const LocalCall& call, const Array& terms, int dim, bool is_reversed) {
  const DType compute = expr::compute_type(call.output().dtype());
  Shape shape = terms.shape();
  shape[dim] = 1;
  Array sum(shape, compute, terms.device());
  reduce_into(sum, terms, Reduce::sum);
  const Array totals = call.gather(sum);

  std::vector<std::uint8_t> is_passed;
  const std::int64_t start = call.box(0).start[dim];
  for (const Box& box : call.gathered_boxes("input")) {
    is_passed.push_back(is_reversed ? box.start[dim] > start : box.start[dim] < start);
  }
  Shape stacked(totals.rank(), 1);
  stacked[0] = totals.size(0);
  const Array mask = upload(is_passed.data(), stacked, boolean, terms.device());
  Array carry(shape, compute, terms.device());
  evaluate_reduced(carry.unsqueeze(0), Reduce::sum, {&mask, &totals}, {}, compute,
                   [](const Exprs& in) -> Exprs { return {where(in[0] != 0, in[1], 0)}; });
  return carry;
}

template <bool kIsReversed>
void cumsum_kernel(const Arguments& args, LocalCall& call) {
  const Array& out = call.output();
  const Array& input = call.input("input");
  if (out.rank() == 0) return copy(out, input);
  const bool only_widens = out.dtype() == i64 && !is_floating(input.dtype());
  const Array terms = only_widens ? input : cast(input, out.dtype());
  const int dim = wrap_dim(args.integer("dim"), out.rank());
  const Array carry = call.merges() ? carry_from_others(call, terms, dim, kIsReversed) : Array();
  kernels::cumsum({out, terms, carry, dim, kIsReversed});
}

const Op& kCumsumReversed = implement("cumsum_reversed", {.kernel = cumsum_kernel<true>});

void cumsum_gradient(const Arguments& args, Backward& backward) {
  backward.set("input", kCumsumReversed(backward.grad(), args.integer("dim")));
}

const Op& kCumsum =
    implement("cumsum", {.kernel = cumsum_kernel<false>, .gradient = cumsum_gradient});

}  // namespace

Tensor cumsum(TensorArg input, std::int64_t dim, const CumsumOptions& options) {
  return kCumsum(input, dim, options.dtype, options.out);
}

}  // namespace tessera
