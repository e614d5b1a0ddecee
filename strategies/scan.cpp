#include "strategies/catalog.h"

namespace tessera {
namespace {

void cumsum_rule(const Arguments& args, Rule& rule) {
  const TensorSpec& input = rule.input("input");
  const int scanned = wrap_dim(args.integer("dim"), input.rank());
  const DType dtype = args.has("dtype")          ? args.dtype("dtype")
                      : is_floating(input.dtype) ? input.dtype
                                                 : i64;
  require(dtype != boolean, "running sums cannot be bools: leave 'dtype' out to count in i64");
  rule.output(input.shape, dtype);
  for (int dim = 0; dim < input.rank(); ++dim) {
    Factor& factor =
        rule.factor(fmt::format("dim{}", dim), input.shape[dim]).input(0, dim).output(0, dim);
    if (dim == scanned)
      factor.summarizes(size_of(is_floating(dtype) ? accumulator_of(dtype) : i64));
  }
}

const bool declared = [] {
  declare("cumsum(Tensor input, int dim, DType? dtype=null) -> Tensor",
          "Splits any dimension. Along `dim`, ranks exchange the totals of their parts.",
          cumsum_rule);
  declare("cumsum_reversed(Tensor input, int dim) -> Tensor", "", cumsum_rule);
  return true;
}();

}  // namespace
}  // namespace tessera
