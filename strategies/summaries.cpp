#include "strategies/summaries.h"

#include "strategies/reductions.h"

namespace tessera {

Shape summary_shape(int fields, const Shape& shape) {
  Shape result = {fields};
  result.append(shape.begin(), shape.end());
  return result;
}

void declare_summarized(Rule& rule, std::initializer_list<DType> dtypes, int fields,
                        DType compute) {
  for (Factor* factor : declare_reduction(rule, dtypes))
    factor->summarizes(fields * size_of(compute));
  const int summary = rule.output(summary_shape(fields, rule.outputs[0].shape), compute);
  for (Factor& factor : rule.all_factors) {
    if (!factor.stage) factor.output(summary, factor.outputs[0].dim + 1);
  }
}

void summarized_gradient_rule(const Arguments& args, Rule& rule) {
  const int input = args.operand("input");
  const int summary = args.operand("summary");
  const Shape& shape = rule.inputs[input]->shape;
  rule.output(shape, rule.inputs[input]->dtype, input);
  const std::vector<bool> is_reduced = listed_dims(args, "dim", shape.rank());
  for (int dim = 0, result_dim = 0; dim < shape.rank(); ++dim) {
    Factor& factor =
        rule.factor(fmt::format("dim {}", dim), shape[dim]).input(input, dim).output(0, dim);
    for (int operand = 0; operand < std::ssize(rule.inputs) && !is_reduced[dim]; ++operand) {
      if (operand != input) factor.input(operand, result_dim + (operand == summary ? 1 : 0));
    }
    if (!is_reduced[dim] || args.flag("keepdim")) ++result_dim;
  }
}

}  // namespace tessera
