#pragma once

#include <tessera/arguments.h>
#include <tessera/random.h>

#include <string>

/// Ops on each element alone. Names, broadcasting and promotion are PyTorch's, and any dimension
/// may be sharded. Each `name(input, ...)` takes `{.out = y}`, and has a form `name_(input, ...)`
/// that writes to `input`.
namespace tessera {

#define TESSERA_UNPACK(...) __VA_ARGS__
#define TESSERA_POINTWISE(name, Input, Options, parameters, arguments)                     \
  Tensor name(Input input, TESSERA_UNPACK parameters const Options& options = {});         \
  inline Tensor name##_(TensorArg input, TESSERA_UNPACK parameters Options options = {}) { \
    options.out = input.tensor;                                                            \
    return name(Input(input.tensor, input.site), TESSERA_UNPACK arguments options);        \
  }
#define TESSERA_UNARY_WITH(name, Options) TESSERA_POINTWISE(name, TensorArg, Options, (), ())
#define TESSERA_UNARY(name) TESSERA_UNARY_WITH(name, OutOptions)
#define TESSERA_BINARY_WITH(name, Options) \
  TESSERA_POINTWISE(name, Operand, Options, (Operand other, ), (std::move(other), ))
#define TESSERA_BINARY(name) TESSERA_BINARY_WITH(name, OutOptions)

// clang-format off

/// `name(input)`, in the input's dtype. `round` goes half to even, and `sign(NaN)` is 0.
TESSERA_UNARY(abs) TESSERA_UNARY(neg) TESSERA_UNARY(sign)
TESSERA_UNARY(ceil) TESSERA_UNARY(floor) TESSERA_UNARY(round) TESSERA_UNARY(trunc)
TESSERA_UNARY(relu) TESSERA_UNARY(relu6) TESSERA_UNARY(bitwise_not)

/// `name(input)`; integers and bools give f32.
TESSERA_UNARY(reciprocal) TESSERA_UNARY(sqrt) TESSERA_UNARY(rsqrt)
TESSERA_UNARY(exp) TESSERA_UNARY(expm1)
TESSERA_UNARY(log) TESSERA_UNARY(log2) TESSERA_UNARY(log10) TESSERA_UNARY(log1p)
TESSERA_UNARY(sin) TESSERA_UNARY(cos) TESSERA_UNARY(tan)
TESSERA_UNARY(asin) TESSERA_UNARY(acos) TESSERA_UNARY(atan)
TESSERA_UNARY(sinh) TESSERA_UNARY(cosh) TESSERA_UNARY(tanh)
TESSERA_UNARY(erf) TESSERA_UNARY(erfc) TESSERA_UNARY(lgamma)
TESSERA_UNARY(sigmoid) TESSERA_UNARY(softsign) TESSERA_UNARY(tanhshrink)

/// `name(input)`, of a floating tensor.
TESSERA_UNARY(silu) TESSERA_UNARY(hardsigmoid) TESSERA_UNARY(hardswish)

/// `name(input)`, giving bools.
TESSERA_UNARY(isnan) TESSERA_UNARY(logical_not)

/// `name(input, other)`; either may be a number. `remainder` takes the sign of `other` and `fmod`
/// that of `input`. `maximum` and `minimum` pass NaN on.
TESSERA_BINARY(mul) TESSERA_BINARY(pow) TESSERA_BINARY(fmod) TESSERA_BINARY(remainder)
TESSERA_BINARY(atan2) TESSERA_BINARY(maximum) TESSERA_BINARY(minimum)

/// `name(input, other)`, giving bools.
TESSERA_BINARY(eq) TESSERA_BINARY(ne) TESSERA_BINARY(lt) TESSERA_BINARY(le)
TESSERA_BINARY(gt) TESSERA_BINARY(ge)
TESSERA_BINARY(logical_and) TESSERA_BINARY(logical_or) TESSERA_BINARY(logical_xor)

/// `name(input, other)`, of integers or bools.
TESSERA_BINARY(bitwise_and) TESSERA_BINARY(bitwise_or) TESSERA_BINARY(bitwise_xor)
TESSERA_BINARY(bitwise_left_shift) TESSERA_BINARY(bitwise_right_shift)

struct AddOptions { Scalar alpha = 1; Out out = {}; };
/// `input + alpha * other`. A pending sum stays pending.
TESSERA_BINARY_WITH(add, AddOptions)
/// `input - alpha * other`. A pending sum stays pending.
TESSERA_BINARY_WITH(sub, AddOptions)
/// `other - alpha * input`. A pending sum stays pending.
TESSERA_BINARY_WITH(rsub, AddOptions)

struct DivOptions { std::optional<std::string> rounding_mode = {}; Out out = {}; };
/// `input / other`: a float, unless `rounding_mode` is "trunc" or "floor".
TESSERA_BINARY_WITH(div, DivOptions)

struct GeluOptions { std::string approximate = "none"; Out out = {}; };
/// The Gaussian error linear unit; `approximate` is "none" or "tanh".
TESSERA_UNARY_WITH(gelu, GeluOptions)

struct HardshrinkOptions { Scalar lambd = 0.5; Out out = {}; };
/// Zero within `lambd` of zero.
TESSERA_UNARY_WITH(hardshrink, HardshrinkOptions)

struct HardtanhOptions { Scalar min_val = -1.0; Scalar max_val = 1.0; Out out = {}; };
/// Limited to [min_val, max_val], in the input's dtype.
TESSERA_UNARY_WITH(hardtanh, HardtanhOptions)

struct LeakyReluOptions { Scalar negative_slope = 0.01; Out out = {}; };
/// Negative values times `negative_slope`.
TESSERA_UNARY_WITH(leaky_relu, LeakyReluOptions)

struct SoftplusOptions { Scalar beta = 1.0; Scalar threshold = 20.0; Out out = {}; };
/// `log(1 + exp(beta * input)) / beta`, and `input` where `beta * input` is above `threshold`.
TESSERA_UNARY_WITH(softplus, SoftplusOptions)

struct ClampOptions { Operand min = {}; Operand max = {}; Out out = {}; };
/// Limited by tensors or numbers, at least one of them: `clamp(x, {.max = 2})`.
TESSERA_UNARY_WITH(clamp, ClampOptions)

struct DropoutOptions { double p = 0.5; bool training = true; Generator* generator = nullptr; Out out = {}; };
/// Zeroes each element with probability `p` and divides the rest by `1 - p`, the same ones under
/// any layout. Outside training, or with `p` of 0, it returns `input` itself.
TESSERA_UNARY_WITH(dropout, DropoutOptions)

struct TriangleOptions { std::int64_t diagonal = 0; Out out = {}; };
/// Zero above the given diagonal of the last two dimensions.
TESSERA_UNARY_WITH(tril, TriangleOptions)
/// Zero below the given diagonal of the last two dimensions.
TESSERA_UNARY_WITH(triu, TriangleOptions)

/// `value` where `input` is at most `threshold`.
TESSERA_POINTWISE(threshold, TensorArg, OutOptions, (Scalar threshold_value, Scalar value,), (threshold_value, value,))

struct AddcmulOptions { Scalar value = 1; Out out = {}; };
/// `input + value * tensor1 * tensor2`.
TESSERA_POINTWISE(addcmul, TensorArg, AddcmulOptions, (const Tensor& tensor1, const Tensor& tensor2,), (tensor1, tensor2,))

/// `input + weight * (end - input)`.
TESSERA_POINTWISE(lerp, TensorArg, OutOptions, (const Tensor& end, Operand weight,), (end, std::move(weight),))

/// `value`, a number or a 0-d tensor, where the bool `mask` is true.
TESSERA_POINTWISE(masked_fill, TensorArg, OutOptions, (const Tensor& mask, Operand value,), (mask, std::move(value),))

/// `input` where the bool `condition` is true, and `other` elsewhere.
Tensor where(TensorArg condition, Operand input, Operand other, const OutOptions& options = {});

// clang-format on

/// `clamp` with both limits in place: `clamp(x, 0, 1)`. A limit of `{}` is absent.
inline Tensor clamp(TensorArg input, Operand min, Operand max, const OutOptions& options = {}) {
  return clamp(input, ClampOptions{std::move(min), std::move(max), options.out});
}
inline Tensor clamp_(TensorArg input, Operand min, Operand max) {
  return clamp(input, std::move(min), std::move(max), {.out = input.tensor});
}

/// The methods of the same names, as functions.
inline Tensor to(TensorArg input, DType dtype) { return input.tensor.to(dtype, input.site); }
inline Tensor clone(TensorArg input) { return input.tensor.clone(input.site); }
inline Tensor detach(const Tensor& input) { return input.detach(); }
inline Tensor copy_(TensorArg input, const Tensor& source) {
  return input.tensor.copy_(source, input.site);
}
inline Tensor fill_(TensorArg input, Scalar value) { return input.tensor.fill_(value, input.site); }

#define TESSERA_OPERATOR(symbol, name) \
  inline Tensor operator symbol(Operand a, Operand b) { return name(std::move(a), std::move(b)); }
#define TESSERA_OPERATORS(symbol, assigning, name) \
  TESSERA_OPERATOR(symbol, name)                   \
  inline Tensor operator assigning(TensorArg a, Operand b) { return name##_(a, std::move(b)); }

// clang-format off

/// Operators stand for the ops of the same meaning; `%` is `remainder`.
TESSERA_OPERATORS(+, +=, add) TESSERA_OPERATORS(-, -=, sub) TESSERA_OPERATORS(*, *=, mul)
TESSERA_OPERATORS(/, /=, div) TESSERA_OPERATORS(%, %=, remainder)
TESSERA_OPERATORS(&, &=, bitwise_and) TESSERA_OPERATORS(|, |=, bitwise_or)
TESSERA_OPERATORS(^, ^=, bitwise_xor)
TESSERA_OPERATORS(<<, <<=, bitwise_left_shift) TESSERA_OPERATORS(>>, >>=, bitwise_right_shift)
TESSERA_OPERATOR(==, eq) TESSERA_OPERATOR(!=, ne) TESSERA_OPERATOR(<, lt) TESSERA_OPERATOR(<=, le)
TESSERA_OPERATOR(>, gt) TESSERA_OPERATOR(>=, ge)
inline Tensor operator-(TensorArg input) { return neg(input); }
inline Tensor operator~(TensorArg input) { return bitwise_not(input); }
inline Tensor operator!(TensorArg input) { return logical_not(input); }

// clang-format on

#undef TESSERA_OPERATORS
#undef TESSERA_OPERATOR
#undef TESSERA_BINARY
#undef TESSERA_BINARY_WITH
#undef TESSERA_UNARY
#undef TESSERA_UNARY_WITH
#undef TESSERA_POINTWISE
#undef TESSERA_UNPACK

}  // namespace tessera
