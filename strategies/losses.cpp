#include "strategies/losses.h"

#include "strategies/catalog.h"
#include "strategies/pointwise.h"

namespace tessera {
namespace {

// The sum of the losses and that of their weights.
constexpr int kTotalFields = 2;

void check_class_loss(const Arguments& args, const Rule& rule) {
  require_floating(rule, "input");
  const Shape& shape = rule.input("input").shape;
  require(!shape.empty(), "the input has no dimension for the classes");
  const TensorSpec& target = rule.input("target");
  require(!is_floating(target.dtype) && target.dtype != boolean,
          "'target' must hold class indices, got {}: convert it with `to(i64)`", target.dtype);
  Shape rows = shape;
  rows.erase(rows.begin() + class_dim(shape.rank()));
  require(
      target.shape == rows,
      "an input of shape {}, with its classes in dimension {}, needs a target of shape {}, got {}",
      shape, class_dim(shape.rank()), rows, target.shape);
  if (args.has("weight")) {
    require_floating(rule, "weight");
    const Shape classes = {shape[class_dim(shape.rank())]};
    require(rule.input("weight").shape == classes,
            "'weight' must have shape {}, one entry for each class, got {}", classes,
            rule.input("weight").shape);
  }
  const double smoothing = label_smoothing(args);
  require(smoothing >= 0 && smoothing <= 1, "'label_smoothing' must be from 0 to 1, got {}",
          smoothing);
}

// Declares the factor of each dimension of `input`, and calls `visit(factor, dim, row_dim)` with
// its dimension in `target`, or -1 for the classes.
template <class Visit>
void declare_class_factors(const Arguments& args, Rule& rule, const Visit& visit) {
  const Shape& shape = rule.input("input").shape;
  for (int dim = 0, row_dim = 0; dim < shape.rank(); ++dim) {
    if (dim == class_dim(shape.rank())) {
      visit(rule.factor("classes", shape[dim]).input(0, dim).input(args.operand("weight"), 0), dim,
            -1);
      continue;
    }
    Factor& factor = rule.factor(dim == 0 ? "batch" : fmt::format("dim {}", dim), shape[dim]);
    visit(factor.input(0, dim).input(args.operand("target"), row_dim), dim, row_dim);
    ++row_dim;
  }
}

void class_loss_rule(const Arguments& args, Rule& rule) {
  check_class_loss(args, rule);
  const DType dtype = rule.input("input").dtype;
  const DType compute = accumulator_of(dtype);
  const Shape& rows = rule.input("target").shape;
  const bool is_reduced = loss_reduction(args) != LossReduction::none;
  const int fields = (args.has("label_smoothing") ? kExponentialFields : 0) + kTargetFields +
                     (label_smoothing(args) > 0 ? kSmoothingFields : 0);
  rule.output(is_reduced ? Shape() : rows, args.has("wide") && args.flag("wide") ? compute : dtype);
  const int summary = rule.output(summary_shape(fields, rows), compute);
  rule.output({}, compute);
  declare_class_factors(args, rule, [&](Factor& factor, int /*dim*/, int row_dim) {
    if (row_dim < 0) {
      factor.summarizes(fields * size_of(compute));
    } else if (is_reduced) {
      factor.output(summary, row_dim + 1).summarizes(kTotalFields * size_of(compute), 1);
    } else {
      factor.output(summary, row_dim + 1).output(0, row_dim);
    }
  });
}

void class_loss_backward_rule(const Arguments& args, Rule& rule) {
  const TensorSpec& input = rule.input("input");
  rule.output(input.shape, input.dtype, args.has("label_smoothing") ? 0 : -1);
  declare_class_factors(args, rule, [&](Factor& factor, int dim, int row_dim) {
    factor.output(0, dim);
    if (row_dim < 0) return;
    factor.input(args.operand("summary"), row_dim + 1);
    if (rule.input("grad").rank() > 0) factor.input(args.operand("grad"), row_dim);
  });
}

void mse_loss_backward_rule(const Arguments& /*args*/, Rule& rule) {
  const Shape shape = broadcast_shapes(rule.input("input").shape, rule.input("target").shape);
  const DType dtype = rule.input("grad").dtype;
  // Terms that are still to be added up keep the accumulator's precision.
  rule.output(shape, shape == rule.input("input").shape ? dtype : accumulator_of(dtype));
  rule.broadcast_factors();
}

void mse_loss_rule(const Arguments& args, Rule& rule) {
  const DType dtype = common_dtype(args, rule.inputs);
  require(is_floating(dtype), "expected floating tensors, got {}", dtype);
  rule.output(broadcast_shapes(rule.input("input").shape, rule.input("target").shape), dtype);
  rule.broadcast_factors();
  if (loss_reduction(args) == LossReduction::none) return;
  rule.outputs[0].shape = {};
  for (Factor& factor : rule.all_factors)
    factor.summarizes(size_of(accumulator_of(dtype))).outputs.clear();
}

const bool declared = [] {
  constexpr std::string_view kMerges =
      "Any dimension may be sharded. One collective merges a few numbers for each row over the "
      "classes, and one more merges a reduced loss over the batch, so that it is replicated.";
  declare(
      "nll_loss(Tensor input, Tensor target, Tensor? weight=null, int ignore_index=-100, "
      "str reduction=\"mean\") -> (Tensor output, Saved summary, Saved divisor)",
      kMerges, class_loss_rule);
  declare(
      "cross_entropy(Tensor input, Tensor target, Tensor? weight=null, int ignore_index=-100, "
      "str reduction=\"mean\", float label_smoothing=0.0, bool wide=false) -> (Tensor output, "
      "Saved summary, Saved "
      "divisor)",
      kMerges, class_loss_rule);
  declare(
      "nll_loss_backward(Like input, Tensor target, Tensor summary, Tensor divisor, Tensor grad, "
      "int ignore_index) -> Tensor",
      "", class_loss_backward_rule);
  declare(
      "cross_entropy_backward(Tensor input, Tensor target, Tensor? weight, Tensor summary, "
      "Tensor divisor, Tensor grad, int ignore_index, float label_smoothing) -> Tensor",
      "", class_loss_backward_rule);
  declare("mse_loss(Tensor input, Tensor target, str reduction=\"mean\") -> Tensor",
          "Any dimension may be sharded. One collective merges a reduced loss, so that it is "
          "replicated.",
          mse_loss_rule);
  declare("mse_loss_backward(Tensor input, Tensor target, Tensor grad, float scale) -> Tensor", "",
          mse_loss_backward_rule);
  return true;
}();

}  // namespace

LossReduction loss_reduction(const Arguments& args) {
  return static_cast<LossReduction>(args.choice("reduction", {"none", "sum", "mean"}));
}

double label_smoothing(const Arguments& args) {
  return args.has("label_smoothing") ? args.real("label_smoothing") : 0;
}

}  // namespace tessera
