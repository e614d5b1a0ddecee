#include "src/array/kernels/scan.h"

#include <tessera/extend/backward.h>
#include <tessera/extend/local_call.h>
#include <tessera/ops/scan.h>

#include "src/array/elementwise.h"
#include "strategies/merge_tree.h"

namespace tessera {
namespace {

// The sum of the parts of each row that the scan passes before it reaches this rank's.
Array carry_from_others(const LocalCall& call, const Array& terms, int dim, bool is_reversed) {
  const DType compute = expr::compute_type(call.output().dtype());
  Shape shape = terms.shape();
  shape[dim] = 1;
  Array sum(shape, compute, terms.device());
  reduce_into(sum, terms, Reduce::sum);

  // Each round of the merge shows the totals of longer runs of parts.
  const auto rounds = routing::merge_rounds(call.gathered_position(),
                                            static_cast<int>(call.gathered_boxes("input").size()));
  Shape stacked = shape;
  stacked.insert(stacked.begin(), std::ssize(rounds));
  const Array passed(stacked, compute, terms.device());
  int round = 0;
  call.merge(sum, [&](const Array& merged, const Array& totals) {
    const int own = rounds[round].own_block;
    reduce_into(passed.narrow(0, round, 1),
                is_reversed ? totals.narrow(0, own + 1, totals.size(0) - own - 1)
                            : totals.narrow(0, 0, own),
                Reduce::sum);
    if (++round < std::ssize(rounds)) reduce_into(merged.unsqueeze(0), totals, Reduce::sum);
  });
  if (rounds.size() == 1) return passed.select(0, 0);
  Array carry(shape, compute, terms.device());
  reduce_into(carry.unsqueeze(0), passed, Reduce::sum);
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

const Op& kCumsumReversed = implement(
    "cumsum_reversed",
    {.kernel = cumsum_kernel<true>, .gradient = [](const Arguments& args, Backward& backward) {
       backward.set("input", cumsum(backward.grad(), args.integer("dim")));
     }});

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
