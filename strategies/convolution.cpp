#include "strategies/convolution.h"

#include "strategies/catalog.h"

namespace tessera {

std::array<std::int64_t, 2> height_and_width(const Arguments& args, std::string_view name) {
  const Dims numbers = args.integers(name);
  require(numbers.rank() == 1 || numbers.rank() == 2,
          "'{}' must be one number, or one for the height and one for the width, got {}", name,
          numbers);
  return {numbers[0], numbers.back()};
}

namespace {

std::array<std::int64_t, 2> at_least(std::int64_t least, const Arguments& args,
                                     std::string_view name) {
  const std::array<std::int64_t, 2> pair = height_and_width(args, name);
  require(std::min(pair[0], pair[1]) >= least, "'{}' must be at least {}, got {}", name, least,
          args.integers(name));
  return pair;
}

const TensorSpec& images(const Rule& rule) {
  require_floating(rule, "input");
  const TensorSpec& input = rule.input("input");
  require(input.rank() == 3 || input.rank() == 4,
          "expected [batch, channels, height, width] or [channels, height, width], got shape {}",
          input.shape);
  require(input.shape[input.rank() - 2] > 0 && input.shape.back() > 0,
          "the height and the width must not be 0, got shape {}", input.shape);
  return input;
}

Shape convolved_shape(const Arguments& args, const Rule& rule) {
  const TensorSpec& input = images(rule);
  const Shape& weight = rule.input("weight").shape;
  const int channels = input.rank() - 3;
  const std::int64_t groups = args.integer("groups");
  for (const std::string_view name : {"weight", "bias"}) {
    if (!args.has(name)) continue;
    require(rule.input(name).dtype == input.dtype,
            "'{}' is {} but 'input' is {}: convert one with to()", name, rule.input(name).dtype,
            input.dtype);
  }
  require(weight.rank() == 4 && weight.numel() > 0,
          "'weight' must be [out channels, in channels / groups, height, width] and not empty, got "
          "shape {}",
          weight);
  require(groups >= 1 && weight[0] % groups == 0,
          "'groups' must be positive and divide the {} output channels, got {}", weight[0], groups);
  require(input.shape[channels] == weight[1] * groups,
          "a weight of shape {} in {} group(s) takes {} channels, but 'input' has shape {}", weight,
          groups, weight[1] * groups, input.shape);
  if (args.has("bias")) {
    require(rule.input("bias").shape == Shape{weight[0]},
            "'bias' must have one value for each of the {} output channels, got shape {}",
            weight[0], rule.input("bias").shape);
  }

  Shape shape = input.shape;
  shape[channels] = weight[0];
  for (int side = 0; side < 2; ++side) {
    std::int64_t& size = shape[channels + 1 + side];
    const std::int64_t padded = size + 2 * at_least(0, args, "padding")[side];
    const std::int64_t reach = (weight[2 + side] - 1) * at_least(1, args, "dilation")[side] + 1;
    require(reach <= padded, "the filter spans a {} of {}, but the padded input has only {}",
            side == 0 ? "height" : "width", reach, padded);
    size = (padded - reach) / at_least(1, args, "stride")[side] + 1;
  }
  return shape;
}

// Any one of input, weight and output follows from the other two, so a convolution and its
// gradients share their factors. `unknown` names the result; the output's gradient is `grad`.
void convolution_rule(const Arguments& args, Rule& rule, std::string_view unknown) {
  struct Member {
    std::string_view name;
    int dim;
    std::int64_t scale = 1;
  };
  const auto declare_factor = [&](std::string name, std::int64_t size,
                                  std::initializer_list<Member> members) {
    Factor& factor = rule.factor(std::move(name), size);
    for (const Member& member : members) {
      const Mapping mapping = {.scale = member.scale};
      if (args.has(member.name)) factor.input(args.operand(member.name), member.dim, mapping);
      if (member.name == unknown) factor.output(0, member.dim, mapping);
    }
    if (!factor.outputs.empty()) return;
    factor.reduces();
    if (args.has("bias")) factor.adds(args.operand("bias"));
  };

  const Shape output = convolved_shape(args, rule);
  const Shape& weight = rule.input("weight").shape;
  const int channels = output.rank() - 3;
  const std::int64_t groups = args.integer("groups");
  const std::int64_t filters = weight[0] / groups;
  rule.output(unknown == "grad" ? output : rule.input(unknown).shape, rule.input("input").dtype);
  rule.flops = 2.0 * output.numel() * (weight[1] * weight[2] * weight[3]);

  if (channels == 1) declare_factor("batch", output[0], {{"input", 0}, {"grad", 0}});
  if (groups == 1) {
    declare_factor("out_channels", weight[0], {{"weight", 0}, {"bias", 0}, {"grad", channels}});
    declare_factor("in_channels", weight[1], {{"input", channels}, {"weight", 1}});
  } else {
    declare_factor("groups", groups,
                   {{"input", channels, weight[1]},
                    {"weight", 0, filters},
                    {"bias", 0, filters},
                    {"grad", channels, filters}});
  }
}

void pooling_rule(const Arguments& args, Rule& rule) {
  const TensorSpec& input = images(rule);
  Shape shape = input.shape;
  if (args.has("output_size")) {
    const std::array<std::int64_t, 2> size = at_least(0, args, "output_size");
    std::copy(size.begin(), size.end(), shape.end() - 2);
  }
  rule.output(shape, input.dtype);
  for (int dim = 0; dim < input.rank() - 2; ++dim) {
    Factor& factor = rule.factor(dim == input.rank() - 3 ? "channels" : "batch", shape[dim]);
    for (int operand = 0; operand < std::ssize(rule.inputs); ++operand) factor.input(operand, dim);
    factor.output(0, dim);
  }
  // A single window is a mean, of which each part of an image has one term.
  const bool is_forward = args.has("output_size");
  const Shape& pooled = is_forward ? shape : rule.input("grad").shape;
  if (pooled[input.rank() - 2] != 1 || pooled.back() != 1) return;
  for (int dim = input.rank() - 2; dim < input.rank(); ++dim) {
    Factor& factor = rule.factor(dim == input.rank() - 2 ? "height" : "width", input.shape[dim]);
    factor.input(0, dim);
    is_forward ? factor.reduces() : factor.output(0, dim);
  }
}

RuleFunction solving_for(std::string_view unknown) {
  return [unknown](const Arguments& args, Rule& rule) { convolution_rule(args, rule, unknown); };
}

const bool declared = [] {
  declare(
      "conv2d(Tensor input, Tensor weight, Tensor? bias=null, int[] stride=[1,1], "
      "int[] padding=[0,0], int[] dilation=[1,1], int groups=1) -> Tensor",
      "Splits the batch, the output channels, or the input channels, which gives a pending sum. "
      "With several groups, channels split between whole groups.",
      solving_for("grad"));
  declare(
      "conv2d_input_backward(Like input, Tensor weight, Tensor grad, int[] stride, int[] padding, "
      "int[] dilation, int groups) -> Tensor",
      "", solving_for("input"));
  declare(
      "conv2d_weight_backward(Tensor input, Like weight, Tensor grad, int[] stride, int[] padding, "
      "int[] dilation, int groups) -> Tensor",
      "", solving_for("weight"));

  declare("adaptive_avg_pool2d(Tensor input, int[] output_size) -> Tensor",
          "Splits the batch or the channels. To a size of 1x1 it also splits the height or the "
          "width, which gives a pending sum.",
          pooling_rule);
  declare("adaptive_avg_pool2d_backward(Like input, Tensor grad) -> Tensor", "", pooling_rule);
  return true;
}();

}  // namespace
}  // namespace tessera
