#include <tessera/extend/backward.h>
#include <tessera/extend/local_call.h>
#include <tessera/ops/pointwise.h>

#include "src/array/kernels/triangle.h"
#include "src/ops/formula.h"

namespace tessera {
namespace {

template <bool kIsUpper>
expr::Expr triangle_of(const Terms& in) {
  const expr::Expr offset = in.coordinate(-1) - in.coordinate(-2);
  const std::int64_t diagonal = in.args.integer("diagonal");
  return where(kIsUpper ? offset >= diagonal : offset <= diagonal, in["input"], 0);
}

// Dense rows, or dense columns, are each a run to copy and a run to clear.
template <bool kIsUpper>
bool copy_and_clear(const Arguments& args, LocalCall& call) {
  const Array& in = call.input("input");
  const Array& out = call.output();
  if (!kernels::triangle.exists_for(out.device()) || out.dtype() != in.dtype()) return false;
  const int rows = out.rank() - 2;
  const int columns = rows + 1;
  const Shape& whole = call.output_spec().shape;
  const Box& box = call.output_box();
  const std::int64_t diagonal = std::clamp(args.integer("diagonal"), -whole[rows], whole[columns]) +
                                box.start[rows] - box.start[columns];
  if (in.stride(columns) == 1 && out.stride(columns) == 1) {
    kernels::triangle({out, in, diagonal, kIsUpper});
  } else if (in.stride(rows) == 1 && out.stride(rows) == 1) {
    kernels::triangle(
        {out.transpose(rows, columns), in.transpose(rows, columns), -diagonal, !kIsUpper});
  } else {
    return false;
  }
  return true;
}

template <bool kIsUpper>
Implementation as_triangle() {
  Implementation implementation = from_formula(triangle_of<kIsUpper>, copy_and_clear<kIsUpper>);
  implementation.gradient = [](const Arguments& args, Backward& node) {
    node.set(0, (kIsUpper ? triu : tril)(node.grad(), {.diagonal = args.integer("diagonal")}));
  };
  implementation.saves_operand = nullptr;
  implementation.has_in_place_form = true;
  return implementation;
}

const Op& kTril = implement("tril", as_triangle<false>());
const Op& kTriu = implement("triu", as_triangle<true>());

}  // namespace

Tensor tril(TensorArg input, const TriangleOptions& options) {
  return kTril(input, options.diagonal, options.out);
}

Tensor triu(TensorArg input, const TriangleOptions& options) {
  return kTriu(input, options.diagonal, options.out);
}

}  // namespace tessera
