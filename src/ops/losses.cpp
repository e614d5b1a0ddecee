#include "src/array/kernels/losses.h"

#include <tessera/extend/backward.h>
#include <tessera/factories.h>
#include <tessera/ops/losses.h>
#include <tessera/ops/pointwise.h>
#include <tessera/ops/softmax.h>
#include <tessera/ops/views.h>

#include "src/array/elementwise.h"
#include "src/array/kernels/softmax.h"
#include "src/ops/recorded_gradient.h"
#include "src/ops/rows.h"
#include "strategies/losses.h"

namespace tessera {
namespace {

using expr::Expr;
using expr::Exprs;
using kernels::Phase;
using kernels::Summary;

// What the kernels of a loss over classes share.
struct ClassLoss {
  ClassLoss(const Arguments& args, const LocalCall& call, const Array& lead, const Array& summary)
      : dim(class_dim(lead.rank())),
        frame(lead, dim, dim + 1),
        summary(summary),
        indices(dense_as(call.input("target"), i64)),
        weight(dense_as(call.input("weight"), summary.dtype())),
        targets{indices, call.box("input").start[dim], call.spec("input").shape[dim],
                args.integer("ignore_index")},
        first_pick(args.has("label_smoothing") ? kExponentialFields : 0),
        smoothing(label_smoothing(args)) {}

  Array field(int index) const { return field_of(summary, index, indices.shape()); }
  Array greatest() const { return field(0); }
  Array sum() const { return field(1); }
  Array picked() const { return field(first_pick); }
  Array picked_weight() const { return field(first_pick + 1); }
  Array is_counted() const { return field(first_pick + 2); }
  Array weighted_sum() const { return field(first_pick + kTargetFields); }
  Array total_weight() const { return field(first_pick + kTargetFields + 1); }

  // The part of a target that smoothing gives to each class.
  double share() const { return smoothing / static_cast<double>(targets.classes); }

  // The weights, or ones, in the shape in which they broadcast to the input.
  Array class_weights() const {
    Shape shape(indices.shape().size() + 1, 1);
    shape[dim] = frame.rows().length;
    return weight ? reshape(weight, shape) : filled(shape, 1, summary.dtype(), summary.device());
  }

  const int dim;
  RowFrame frame;
  const Array& summary;
  const Array indices;
  const Array weight;
  const kernels::Targets targets;
  const int first_pick;
  const double smoothing;
};

void summarize_classes(const LocalCall& call, ClassLoss& loss) {
  const Array& input = call.input("input");
  const kernels::Rows& rows = loss.frame.rows();
  const auto from = loss.frame.input(input);
  const bool has_logits = loss.first_pick > 0;
  if (has_logits) kernels::softmax({rows, Phase::summarize, loss.summary, from});
  kernels::pick_targets({rows, loss.summary.narrow(0, loss.first_pick, kTargetFields), from,
                         loss.targets, loss.weight});
  if (loss.smoothing > 0) {
    const Array weights = loss.class_weights();
    evaluate_reduced(loss.weighted_sum().unsqueeze(loss.dim), Reduce::sum, {&input, &weights}, {},
                     weights.dtype(), [](const Exprs& in) -> Exprs { return {in[0] * in[1]}; });
    const Array total(Shape(input.shape().size(), 1), weights.dtype(), weights.device());
    reduce_into(total, weights, Reduce::sum);
    copy(loss.total_weight(), reshape(total, {}));
  }
  merge_ranks(call, loss.summary, has_logits ? Summary::exponentials : Summary::sums);
}

// Writes each row's loss to `out`, or with `adds_up` their sum.
void find_losses(const ClassLoss& loss, const Array& out, bool adds_up) {
  const auto emit = [&](std::initializer_list<const Array*> arrays,
                        std::initializer_list<Scalar> scalars, Formula formula) {
    adds_up ? evaluate_reduced(out, Reduce::sum, arrays, scalars, loss.summary.dtype(), formula)
            : evaluate({&out}, arrays, scalars, loss.summary.dtype(), formula);
  };
  const Array picked = loss.picked(), weight = loss.picked_weight();
  if (loss.first_pick == 0) {
    return emit({&picked, &weight}, {},
                [](const Exprs& in) -> Exprs { return {0 - in[0] * in[1]}; });
  }
  const Array is_counted = loss.is_counted(), greatest = loss.greatest(), sum = loss.sum();
  // An infinite maximum leaves no probabilities, whichever class is the target.
  static constexpr auto unsmoothed = [](const Exprs& in) {
    return (in[3] - in[0] + log(in[4]) + in[3] * 0) * in[1];
  };
  if (loss.smoothing == 0) {
    return emit({&picked, &weight, &is_counted, &greatest, &sum}, {},
                [](const Exprs& in) -> Exprs { return {where(in[2] == 0, 0, unsmoothed(in))}; });
  }
  const Array weighted_sum = loss.weighted_sum(), total_weight = loss.total_weight();
  emit({&picked, &weight, &is_counted, &greatest, &sum, &weighted_sum, &total_weight},
       {1 - loss.smoothing, loss.share()}, [](const Exprs& in) -> Exprs {
         const Expr of_all_classes = (in[3] + log(in[4])) * in[6] - in[5];
         return {where(in[2] == 0, 0, unsmoothed(in) * in[7] + of_all_classes * in[8])};
       });
}

void class_loss_kernel(const Arguments& args, LocalCall& call) {
  ClassLoss loss(args, call, call.input("input"), call.output(1));
  summarize_classes(call, loss);
  const Array& output = call.output();
  const Array& divisor = call.output(2);
  const LossReduction reduction = loss_reduction(args);
  if (reduction != LossReduction::mean) fill(divisor, 1);
  if (reduction == LossReduction::none) return find_losses(loss, output, false);

  const Array totals({reduction == LossReduction::mean ? 2 : 1}, divisor.dtype(), divisor.device());
  const Shape single(loss.indices.shape().size(), 1);
  find_losses(loss, field_of(totals, 0, single), true);
  if (reduction == LossReduction::mean)
    reduce_into(field_of(totals, 1, single), loss.picked_weight(), Reduce::sum);
  merge_ranks(call, totals, Summary::sums, 1);
  const Array sum = totals.select(0, 0);
  if (reduction == LossReduction::sum) return copy(output, sum);
  const Array weight = totals.select(0, 1);
  evaluate({&output, &divisor}, {&sum, &weight}, {}, totals.dtype(), [](const Exprs& in) -> Exprs {
    return {in[0] / in[1], in[1]};
  });
}

void nll_loss_backward_kernel(const Arguments& args, LocalCall& call) {
  const Array summary = contiguous(call.input("summary"));
  ClassLoss loss(args, call, call.output(), summary);
  const Array weight = loss.picked_weight();
  const Array at_target(weight.shape(), summary.dtype(), summary.device());
  evaluate({&at_target}, {&call.input("grad"), &call.input("divisor"), &weight}, {},
           summary.dtype(), [](const Exprs& in) -> Exprs { return {-(in[0] / in[1] * in[2])}; });
  fill(call.output(), 0);
  kernels::place_targets(
      {loss.frame.rows(), at_target, loss.frame.output(call.output()), loss.targets});
}

// The gradient is the softmax of each row, scaled, less the smoothed target. The element at the
// target is worked out apart, so that it is rounded only once.
void cross_entropy_backward_kernel(const Arguments& args, LocalCall& call) {
  const Array& input = call.input("input");
  const Array summary = contiguous(call.input("summary"));
  const DType compute = summary.dtype();
  ClassLoss loss(args, call, call.output(), summary);
  const Shape& shape = loss.indices.shape();
  const Array picked = loss.picked(), weight = loss.picked_weight(), is_counted = loss.is_counted();
  const Array greatest = loss.greatest(), sum = loss.sum();
  const Array total_weight = loss.smoothing > 0 ? loss.total_weight() : weight;

  // Its first two fields are the summary that makes `softmax` scale the rows.
  const Array terms({4, shape.numel()}, compute, input.device());
  const Array pivot = field_of(terms, 0, shape), divisor = field_of(terms, 1, shape);
  const Array at_target = field_of(terms, 2, shape), evenly = field_of(terms, 3, shape);
  evaluate(
      {&pivot, &divisor, &at_target, &evenly},
      {&call.input("grad"), &call.input("divisor"), &picked, &weight, &is_counted, &greatest, &sum,
       &total_weight},
      {1 - loss.smoothing, loss.smoothing > 0 ? loss.share() : 0}, compute,
      [](const Exprs& in) -> Exprs {
        const Expr grad = where(in[4] == 0, 0, in[0] / in[1]);
        const Expr on_target = grad * in[8] * in[3], on_each = grad * in[9];
        const Expr scale = on_target + on_each * in[7];
        const Expr probability = exp(in[2] - in[5]) / in[6];
        return {in[5], in[6] / scale, probability * scale - on_target - on_each * in[3], on_each};
      });

  const auto to = loss.frame.output(call.output());
  if (loss.smoothing == 0) {
    kernels::softmax({loss.frame.rows(), Phase::finish, terms, loss.frame.input(input), to});
  } else {
    const Array weights = loss.class_weights(), row_pivot = pivot.unsqueeze(loss.dim);
    const Array row_divisor = divisor.unsqueeze(loss.dim), row_evenly = evenly.unsqueeze(loss.dim);
    evaluate({&loss.frame.written()}, {&input, &row_pivot, &row_divisor, &row_evenly, &weights}, {},
             compute,
             [](const Exprs& in) -> Exprs { return {exp(in[0] - in[1]) / in[2] - in[3] * in[4]}; });
  }
  kernels::place_targets({loss.frame.rows(), at_target, to, loss.targets});
  loss.frame.flush();
}

const Op& kNllLossBackward = implement("nll_loss_backward", {.kernel = nll_loss_backward_kernel});
const Op& kCrossEntropyBackward =
    implement("cross_entropy_backward", {.kernel = cross_entropy_backward_kernel});

void refuse_weight_gradient(const Backward& node) {
  require(!node.needs("weight"),
          "the weights of the classes have no gradient: pass `weight.detach()`");
}

void nll_loss_gradient(const Arguments& args, Backward& node) {
  refuse_weight_gradient(node);
  const auto scaled_by = [&](const Tensor& grad) {
    return kNllLossBackward(like(node.spec(0)), node.saved("target"), node.saved("summary"),
                            node.saved("divisor"), grad, args.integer("ignore_index"));
  };
  if (!is_gradient_recorded()) return node.set(0, scaled_by(node.grad()));
  // The loss is linear in its input, so its slopes are constants.
  const Tensor& grad = node.grad();
  const Tensor slopes = scaled_by(ones_like(grad)).detach();
  node.set(0, slopes * (grad.dim() == 0 ? grad : unsqueeze(grad, class_dim(slopes.dim()))));
}

void cross_entropy_gradient(const Arguments& args, Backward& node) {
  refuse_weight_gradient(node);
  const double smoothing = label_smoothing(args);
  if (is_gradient_recorded() && smoothing == 0) {
    return differentiate_formula(node, {"input"}, [&](const Tensors& in) -> Tensors {
      const Tensor scores = in[0].to(node.output_spec()->dtype);
      return {nll_loss(log_softmax(scores, class_dim(scores.dim())), node.saved("target"),
                       node.saved("weight"),
                       {args.integer("ignore_index"), args.text("reduction")})};
    });
  }
  node.set(0, kCrossEntropyBackward(node.saved("input"), node.saved("target"),
                                    smoothing > 0 ? node.saved("weight") : Tensor(),
                                    node.saved("summary"), node.saved("divisor"), node.grad(),
                                    args.integer("ignore_index"), smoothing));
}

const Op& kNllLoss = implement("nll_loss", {.kernel = class_loss_kernel,
                                            .gradient = nll_loss_gradient,
                                            .saves = {"target", "summary", "divisor"}});
const Op& kCrossEntropy =
    implement("cross_entropy", {.kernel = class_loss_kernel,
                                .gradient = cross_entropy_gradient,
                                .saves = {"input", "target", "weight", "summary", "divisor"}});

double mse_divisor(const Arguments& args, const Shape& input, const Shape& target) {
  const bool is_mean = loss_reduction(args) == LossReduction::mean;
  return is_mean ? static_cast<double>(broadcast_shapes(input, target).numel()) : 1;
}

void mse_loss_kernel(const Arguments& args, LocalCall& call) {
  const Array& input = call.input("input");
  const Array& target = call.input("target");
  const Array& output = call.output();
  const DType compute = accumulator_of(output.dtype());
  const Formula squared = [](const Exprs& in) -> Exprs {
    return {(in[0] - in[1]) * (in[0] - in[1])};
  };
  if (loss_reduction(args) == LossReduction::none)
    return evaluate({&output}, {&input, &target}, {}, compute, squared);
  const Array total({1}, compute, output.device());
  evaluate_reduced(
      field_of(total, 0, Shape(std::max(input.shape().size(), target.shape().size()), 1)),
      Reduce::sum, {&input, &target}, {}, compute, squared,
      mse_divisor(args, call.spec(0).shape, call.spec(1).shape));
  merge_ranks(call, total, Summary::sums);
  copy(output, total.select(0, 0));
}

void mse_loss_backward_kernel(const Arguments& args, LocalCall& call) {
  evaluate({&call.output()}, {&call.input("input"), &call.input("target"), &call.input("grad")},
           {args.real("scale")}, accumulator_of(call.output().dtype()),
           [](const Exprs& in) -> Exprs { return {(in[0] - in[1]) * (in[2] * in[3])}; });
}

const Op& kMseLossBackward = implement("mse_loss_backward", {.kernel = mse_loss_backward_kernel});

void mse_loss_gradient(const Arguments& args, Backward& node) {
  const double scale = 2 / mse_divisor(args, node.spec(0)->shape, node.spec(1)->shape);
  for (const int operand : {0, 1}) {
    if (!node.needs(operand)) continue;
    const Tensor own = node.saved(operand), other = node.saved(1 - operand);
    node.set(operand, is_gradient_recorded() ? (own - other) * (node.grad() * scale)
                                             : kMseLossBackward(own, other, node.grad(), scale));
  }
}

const Op& kMseLoss = implement(
    "mse_loss",
    {.kernel = mse_loss_kernel, .gradient = mse_loss_gradient, .saves = {"input", "target"}});

}  // namespace

Tensor nll_loss(TensorArg input, const Tensor& target, const Tensor& weight,
                const NllLossOptions& options) {
  return kNllLoss(input, target, weight, options.ignore_index, options.reduction, options.out);
}

Tensor cross_entropy(TensorArg input, const Tensor& target, const Tensor& weight,
                     const CrossEntropyOptions& options) {
  return kCrossEntropy(input, target, weight, options.ignore_index, options.reduction,
                       options.label_smoothing, options.wide, options.out);
}

Tensor mse_loss(TensorArg input, const Tensor& target, const MseLossOptions& options) {
  return kMseLoss(input, target, options.reduction, options.out);
}

}  // namespace tessera
