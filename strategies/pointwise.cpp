#include "strategies/pointwise.h"

#include <array>
#include <cmath>

#include "strategies/catalog.h"

namespace tessera {
namespace {

constexpr std::string_view kAnySplit =
    "Any dimension may be sharded. Pending inputs are resolved first.";
constexpr std::string_view kLinear = "Any dimension may be sharded. A pending sum stays pending.";
constexpr std::string_view kScaling =
    "Any dimension may be sharded. A pending sum that is scaled by a finite, non-zero number stays "
    "pending.";

int kind_of(DType dtype) { return is_floating(dtype) ? 2 : dtype == boolean ? 0 : 1; }

// How the result's dtype follows from the operands' common one.
using Typing = DType (*)(DType common);

DType same(DType common) { return common; }
DType floating(DType common) { return is_floating(common) ? common : f32; }
DType truth(DType /*common*/) { return boolean; }

DType numeric(DType common) {
  require(common != boolean,
          "expected numbers, got bools: use a logical op, or convert them with `to`");
  return common;
}

DType floats_only(DType common) {
  require(is_floating(common), "expected a floating tensor, got {}", common);
  return common;
}

DType bits(DType common) {
  require(!is_floating(common), "expected integers or bools, got {}", common);
  return common;
}

Shape common_shape(const Rule& rule) {
  Shape shape;
  for (const Spec& input : rule.inputs) shape = broadcast_shapes(shape, input->shape);
  return shape;
}

// Results take the memory order of the first operand that has their shape.
void elementwise(Rule& rule, std::span<const DType> results) {
  const Shape shape = common_shape(rule);
  const auto model = std::find_if(rule.inputs.begin(), rule.inputs.end(),
                                  [&](const Spec& input) { return input->shape == shape; });
  for (const DType dtype : results) {
    rule.output(shape, dtype, model == rule.inputs.end() ? -1 : int(model - rule.inputs.begin()));
  }
  rule.broadcast_factors();
}

void elementwise(Rule& rule, DType result) { elementwise(rule, {&result, 1}); }

void promoted(Rule& rule, Typing typing) {
  elementwise(rule, typing(common_dtype(rule.args, rule.inputs)));
}

// The result has the first operand's shape and dtype.
void like_first(const Arguments& /*args*/, Rule& rule) {
  const TensorSpec& first = *rule.inputs[0];
  for (const Spec& input : rule.inputs) {
    require(broadcast_shapes(first.shape, input->shape) == first.shape,
            "shape {} does not broadcast to {}", input->shape, first.shape);
  }
  elementwise(rule, first.dtype);
}

bool scales_safely(const Arguments& args, std::string_view name) {
  const double size = std::abs(args.real(name));
  return size > 1e-30 && size < 1e30;
}

// Parts that were converted one by one would not add up to the converted sum.
void pass_sum(Rule& rule) {
  std::vector<int> operands;
  for (const Spec& input : rule.inputs) {
    if (input->dtype != rule.outputs[0].dtype || input->dtype == boolean) return;
    operands.push_back(static_cast<int>(operands.size()));
  }
  rule.passes(Partial(), std::move(operands));
}

void add_rule(const Arguments& args, Rule& rule) {
  promoted(rule, args.schema().name == "add" ? same : numeric);
  require(args.scalar("alpha").dtype() != f64 || is_floating(rule.outputs[0].dtype),
          "alpha is {}, but the tensors are {}", args.scalar("alpha"), rule.outputs[0].dtype);
  if (rule.inputs.size() == 2 && scales_safely(args, "alpha")) pass_sum(rule);
}

void mul_rule(const Arguments& args, Rule& rule) {
  promoted(rule, same);
  if (rule.inputs.size() == 1 && scales_safely(args, args.operand("input") < 0 ? "input" : "other"))
    pass_sum(rule);
}

void div_rule(const Arguments& args, Rule& rule) {
  const bool rounds = args.has("rounding_mode");
  if (rounds) args.choice("rounding_mode", {"trunc", "floor"});
  promoted(rule, rounds ? numeric : floating);
  if (!rounds && args.operand("other") < 0 && scales_safely(args, "other")) pass_sum(rule);
}

void require_bool(const Rule& rule, std::string_view name) {
  require(rule.input(name).dtype == boolean, "'{}' must be a bool tensor, got {}", name,
          rule.input(name).dtype);
}

void copy_rule(const Arguments& args, Rule& rule) {
  like_first(args, rule);
  rule.passes_any({0});
}

void declare_each(std::initializer_list<std::string_view> names, std::string_view parameters,
                  Typing typing) {
  for (const std::string_view name : names) {
    declare(fmt::format("{}({}) -> Tensor", name, parameters), kAnySplit,
            [typing](const Arguments& /*args*/, Rule& rule) { promoted(rule, typing); });
  }
}

void declare_unary() {
  constexpr std::string_view kInput = "Tensor input";
  declare_each({"sign"}, kInput, same);
  declare_each({"abs", "ceil", "floor", "round", "trunc", "relu", "relu6"}, kInput, numeric);
  declare_each(
      {"reciprocal", "sqrt", "rsqrt", "exp",  "expm1",  "log",     "log2",     "log10",
       "log1p",      "sin",  "cos",   "tan",  "asin",   "acos",    "atan",     "sinh",
       "cosh",       "tanh", "erf",   "erfc", "lgamma", "sigmoid", "softsign", "tanhshrink"},
      kInput, floating);
  declare_each({"silu", "hardsigmoid", "hardswish"}, kInput, floats_only);
  declare_each({"isnan", "logical_not"}, kInput, truth);
  declare_each({"bitwise_not"}, kInput, bits);
  declare_each({"hardshrink"}, "Tensor input, Scalar lambd=0.5", floats_only);
  declare_each({"hardtanh"}, "Tensor input, Scalar min_val=-1.0, Scalar max_val=1.0", numeric);
  declare_each({"leaky_relu"}, "Tensor input, Scalar negative_slope=0.01", floats_only);
  declare_each({"softplus"}, "Tensor input, Scalar beta=1.0, Scalar threshold=20.0", floats_only);
  declare_each({"threshold"}, "Tensor input, Scalar threshold, Scalar value", numeric);
  declare("neg(Tensor input) -> Tensor", kLinear, [](const Arguments& /*args*/, Rule& rule) {
    promoted(rule, numeric);
    pass_sum(rule);
  });
  declare(R"(gelu(Tensor input, str approximate="none") -> Tensor)", kAnySplit,
          [](const Arguments& args, Rule& rule) {
            args.choice("approximate", {"none", "tanh"});
            promoted(rule, floats_only);
          });
  for (const std::string_view name : {"tril", "triu"}) {
    declare(fmt::format("{}(Tensor input, int diagonal=0) -> Tensor", name), kAnySplit,
            [](const Arguments& args, Rule& rule) {
              require(rule.inputs[0]->rank() >= 2, "expected at least 2 dimensions, got shape {}",
                      rule.inputs[0]->shape);
              like_first(args, rule);
            });
  }
}

void declare_binary() {
  constexpr std::string_view kPair = "Operand input, Operand other";
  declare_each({"maximum", "minimum"}, kPair, same);
  declare_each({"fmod", "remainder"}, kPair, numeric);
  declare_each({"atan2"}, kPair, floating);
  declare_each({"eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"},
               kPair, truth);
  declare_each(
      {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"},
      kPair, bits);
  declare_each({"pow"}, "Operand input, Operand exponent", same);
  for (const std::string_view name : {"add", "sub", "rsub"}) {
    declare(fmt::format("{}({}, Scalar alpha=1) -> Tensor", name, kPair), kLinear, add_rule);
  }
  declare("mul(Operand input, Operand other) -> Tensor", kScaling, mul_rule);
  declare("div(Operand input, Operand other, str? rounding_mode=null) -> Tensor", kScaling,
          div_rule);
}

void declare_ternary() {
  declare_each({"addcmul"}, "Tensor input, Tensor tensor1, Tensor tensor2, Scalar value=1",
               numeric);
  declare_each({"lerp"}, "Tensor input, Tensor end, Operand weight", floats_only);
  declare("clamp(Tensor input, Operand? min=null, Operand? max=null) -> Tensor", kAnySplit,
          [](const Arguments& args, Rule& rule) {
            require(args.has("min") || args.has("max"), "give 'min', 'max' or both");
            promoted(rule, same);
          });
  declare("where(Tensor condition, Operand input, Operand other) -> Tensor", kAnySplit,
          [](const Arguments& /*args*/, Rule& rule) {
            require_bool(rule, "condition");
            promoted(rule, same);
          });
  declare("masked_fill(Tensor input, Tensor mask, Operand value) -> Tensor", kAnySplit,
          [](const Arguments& args, Rule& rule) {
            require_bool(rule, "mask");
            if (args.operand("value") >= 0) {
              require(rule.input("value").rank() == 0,
                      "'value' must be a number or a 0-d tensor, got shape {}",
                      rule.input("value").shape);
            }
            elementwise(rule, rule.input("input").dtype);
          });
}

void declare_copies() {
  declare("to(Tensor input, DType dtype) -> Tensor", kAnySplit,
          [](const Arguments& args, Rule& rule) { elementwise(rule, args.dtype("dtype")); });
  declare("clone(Tensor input) -> Tensor", "Any layout is kept, pending reductions too.",
          copy_rule);
  declare("contiguous(Tensor input) -> Tensor", "Any layout is kept, pending reductions too.",
          [](const Arguments& args, Rule& rule) {
            copy_rule(args, rule);
            rule.outputs[0].ordered_like = -1;
          });
  declare("redistribute(Tensor input, Like like) -> Tensor", "", nullptr);
  declare("copy(Like like, Operand source) -> Tensor", "", like_first);
}

void declare_generated() {
  declare("sequence(Like like, Scalar start, Scalar step) -> Tensor", "", like_first);
  declare("diagonal_ones(Like like) -> Tensor", "", like_first);
  for (const std::string_view name : {"uniform", "normal"}) {
    declare(fmt::format("{}(Like like, Scalar seed, Scalar draw) -> Tensor", name), "",
            [](const Arguments& /*args*/, Rule& rule) { promoted(rule, floats_only); });
  }
  declare(
      "uniform_integers(Like like, Scalar low, Scalar count, Scalar seed, Scalar draw) -> Tensor",
      "", like_first);
  declare("dropout(Tensor input, Scalar p=0.5, Scalar seed=0, Scalar draw=0) -> Tensor",
          "Any dimension may be sharded, and the same elements are dropped under any layout.",
          [](const Arguments& /*args*/, Rule& rule) { promoted(rule, floats_only); });
}

void declare_fused() {
  declare("map(Tensor[] inputs, Scalar[] scalars, Body body) -> Tensor[]", "",
          [](const Arguments& args, Rule& rule) { elementwise(rule, args.body()->results); });
  declare(
      "adamw_update(Tensor(a!) parameter, Tensor gradient, Tensor(b!) mean, Tensor(c!) square, "
      "Scalar decay, Scalar step_size, Scalar mean_rate, Scalar square_rate, Scalar square_scale, "
      "Scalar eps) -> (Tensor(a!), Tensor(b!), Tensor(c!))",
      "", [](const Arguments& /*args*/, Rule& rule) {
        elementwise(rule, std::array{rule.input("parameter").dtype, rule.input("mean").dtype,
                                     rule.input("square").dtype});
      });
  declare(
      "sgd_update(Tensor(a!) parameter, Tensor gradient, Scalar lr, Scalar weight_decay) "
      "-> Tensor(a!)",
      "", [](const Arguments& /*args*/, Rule& rule) {
        elementwise(rule, std::array{rule.input("parameter").dtype});
      });
  declare(
      "momentum_update(Tensor(a!) parameter, Tensor gradient, Tensor(b!) velocity, Scalar lr, "
      "Scalar weight_decay, Scalar momentum, Scalar gain, bool nesterov) "
      "-> (Tensor(a!), Tensor(b!))",
      "", [](const Arguments& /*args*/, Rule& rule) {
        elementwise(rule, std::array{rule.input("parameter").dtype, rule.input("velocity").dtype});
      });
}

const bool declared = [] {
  declare_unary();
  declare_binary();
  declare_ternary();
  declare_copies();
  declare_generated();
  declare_fused();
  return true;
}();

}  // namespace

DType common_dtype(const Arguments& args, const std::vector<Spec>& inputs) {
  // Numbers, 0-d tensors and other tensors. A bool changes nothing, so it stands for none.
  std::array<DType, 3> by_rank = {boolean, boolean, boolean};
  for (const Parameter& parameter : args.schema().parameters) {
    const std::string& name = parameter.name;
    if (parameter.type != ParameterType::operand || !args.has(name) || args.operand(name) >= 0)
      continue;
    const DType given = args.scalar(name).dtype();
    by_rank[0] = promote(by_rank[0], given == f64 ? f32 : given);
  }
  for (const Spec& input : inputs) {
    DType& joined = by_rank[input->rank() == 0 ? 1 : 2];
    joined = promote(joined, input->dtype);
  }
  DType common = by_rank[0];
  for (const DType higher : {by_rank[1], by_rank[2]}) {
    if (kind_of(higher) >= kind_of(common)) common = higher;
  }
  return common;
}

}  // namespace tessera
