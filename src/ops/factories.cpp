#include <tessera/factories.h>
#include <tessera/ops/pointwise.h>

#include <atomic>
#include <cmath>
#include <numbers>

#include "src/array/elementwise.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/history.h"
#include "src/dispatch/movement.h"
#include "src/ops/formula.h"

namespace tessera {
namespace {

using expr::Expr;

// Each draw owns two streams, since a normal value takes two uniform ones.
Expr draw_uniform(const Terms& in, DType type, int stream = 0) {
  return uniform(in.raw("seed"), in.raw("draw") * 2 + stream, in.position(), type);
}

// 16-bit values are cut short, since rounding could reach 1.
Expr uniform_value(const Terms& in) {
  const Expr value = draw_uniform(in, in.type());
  const int levels = in.dtype() == f16 ? 1 << 11 : 1 << 8;
  return size_of(in.dtype()) == 2 ? floor(value * levels) / levels : value;
}

// Box and Muller's transform.
Expr normal_value(const Terms& in) {
  const Expr radius = sqrt(log(1 - draw_uniform(in, in.type())) * -2);
  return radius * cos(draw_uniform(in, in.type(), 1) * (2 * std::numbers::pi));
}

Expr uniform_integer(const Terms& in) {
  return cast(draw_uniform(in, f64) * cast(in.raw("count"), f64), i64) + in.raw("low");
}

Expr sequence_value(const Terms& in) {
  const DType type = promote(in.raw("start").type(), promote(in.raw("step").type(), i64));
  return cast(in.raw("start"), type) + cast(in.position(), type) * cast(in.raw("step"), type);
}

Expr dropped(const Terms& in) {
  return where(draw_uniform(in, f32) < cast(in["p"], f32), 0,
               in.is("p", 1) ? in["input"] : in["input"] / (1 - in["p"]));
}

const Op& kUniform = implement("uniform", from_formula(uniform_value));
const Op& kNormal = implement("normal", from_formula(normal_value));
const Op& kUniformIntegers = implement("uniform_integers", from_formula(uniform_integer));
const Op& kSequence = implement("sequence", from_formula(sequence_value));
const Op& kDropout = implement_formula("dropout", dropped);
const Op& kDiagonalOnes =
    implement("diagonal_ones",
              from_formula([](const Terms& in) { return in.coordinate(-1) == in.coordinate(-2); }));

// Calls a random op, whose last arguments are the state of the generator, and advances that.
template <class... Args>
Tensor draw(const Op& op, Generator* given, const Tensor& first, const Args&... args) {
  Generator& generator = given != nullptr            ? *given
                         : first.layout().has_mesh() ? mesh_generator()
                                                     : plain_generator();
  const std::atomic_ref draws(generator.draws);
  const std::uint64_t before = draws;
  const Generator state = next_draw(generator);
  try {
    return op(first, args..., static_cast<std::int64_t>(state.seed),
              static_cast<std::int64_t>(state.draws));
  } catch (...) {
    // A call that is refused gives its draw back, unless that was an old one or is not the latest.
    std::uint64_t next = state.draws + 1;
    if (state.draws >= before) draws.compare_exchange_strong(next, state.draws);
    throw;
  }
}

// `generate` gets a tensor without values, whose pending axes are replicated, and makes one like
// it.
template <class Generate>
Tensor make(const char* name, const Shape& shape, DType usual, const Layout& layout,
            const FactoryOptions& options, const Generate& generate) {
  return on_behalf_of({name, {}}, [&] {
    const Spec spec = make_spec(shape, options.dtype.value_or(usual), layout,
                                options.device.value_or(default_device()));
    require(spec->device == options.device.value_or(spec->device),
            "'device' differs from the mesh's, which is {}", spec->device);
    Tensor result = generate(like(layout.pending() ? with_layout(*spec, layout.resolved()) : spec));
    if (result.layout() != spec->layout) result = relayout(result, spec->layout, false);
    return result.requires_grad_(options.requires_grad);
  });
}

FactoryOptions options_like(const Tensor& other, FactoryOptions options) {
  options.dtype = options.dtype.value_or(other.dtype());
  options.device = options.device.value_or(other.device());
  return options;
}

}  // namespace

Generator& mesh_generator() {
  static Generator generator;
  return generator;
}

Generator& plain_generator() {
  static Generator generator;
  return generator;
}

void manual_seed(std::uint64_t seed) { mesh_generator() = plain_generator() = {.seed = seed}; }

Tensor empty(const Shape& shape, const Layout& layout, const FactoryOptions& options) {
  return make("empty", shape, f32, layout, options, [&](const Tensor& model) {
    const TensorSpec& spec = *model.impl().spec;
    return allocate_tensor(with_layout(spec, layout), spec.hash);
  });
}

Tensor full(const Shape& shape, Scalar value, const Layout& layout, const FactoryOptions& options) {
  static const Op& copy = find_op("copy");
  return make("full", shape, value.dtype() == f64 ? f32 : value.dtype(), layout, options,
              [&](const Tensor& model) { return copy(model, value); });
}

Tensor zeros(const Shape& shape, const Layout& layout, const FactoryOptions& options) {
  return on_behalf_of({"zeros", {}}, [&] { return full(shape, 0.0, layout, options); });
}

Tensor ones(const Shape& shape, const Layout& layout, const FactoryOptions& options) {
  return on_behalf_of({"ones", {}}, [&] { return full(shape, 1.0, layout, options); });
}

Tensor rand(const Shape& shape, const Layout& layout, const FactoryOptions& options) {
  return make("rand", shape, f32, layout, options,
              [&](const Tensor& model) { return draw(kUniform, options.generator, model); });
}

Tensor randn(const Shape& shape, const Layout& layout, const FactoryOptions& options) {
  return make("randn", shape, f32, layout, options,
              [&](const Tensor& model) { return draw(kNormal, options.generator, model); });
}

Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, const Layout& layout,
               const FactoryOptions& options) {
  return make("randint", shape, i64, layout, options, [&](const Tensor& model) {
    require(low < high && std::uint64_t(high) - std::uint64_t(low) <= std::uint64_t{1} << 53,
            "expected 1 to 2^53 values, got the range from {} to {}", low, high);
    return draw(kUniformIntegers, options.generator, model, low, high - low);
  });
}

Tensor arange(Scalar start, Scalar end, Scalar step, const Layout& layout,
              const FactoryOptions& options) {
  const long double steps =
      std::ceil((end.as<long double>() - start.as<long double>()) / step.as<long double>());
  const bool has_floats = start.dtype() == f64 || end.dtype() == f64 || step.dtype() == f64;
  // Floats are counted in f64, as in PyTorch, so that a step of 0.1 gives the expected length.
  const long double count =
      has_floats ? std::ceil((end.as<double>() - start.as<double>()) / step.as<double>()) : steps;
  require(count >= 0 && count < 0x1p62, "arange: steps of {} do not lead from {} to {}", step,
          start, end);
  return make("arange", {static_cast<std::int64_t>(count)}, has_floats ? f32 : i64, layout, options,
              [&](const Tensor& model) { return kSequence(model, start, step); });
}

Tensor eye(std::int64_t n, const Layout& layout, const FactoryOptions& options) {
  return make("eye", {n, n}, f32, layout, options,
              [](const Tensor& model) { return kDiagonalOnes(model); });
}

Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype,
                  const FactoryOptions& options) {
  return make("tensor", shape, dtype, {}, options, [&](const Tensor& model) {
    const Spec& spec = model.impl().spec;
    require(std::ssize(bytes) == shape.numel() * size_of(dtype), "{} values do not fill shape {}",
            bytes.size() / size_of(dtype), shape);
    return make_tensor(spec, cast(upload(bytes.data(), shape, dtype, spec->device), spec->dtype),
                       0);
  });
}

Tensor dropout(TensorArg input, const DropoutOptions& options) {
  return on_behalf_of({"dropout", input.site}, [&] {
    require(options.p >= 0 && options.p <= 1, "p must lie between 0 and 1, got {}", options.p);
    if (options.training && options.p > 0)
      return draw(kDropout, options.generator, input.tensor, options.out, options.p);
    return options.out.tensors.empty() ? input.tensor : options.out.tensors[0].copy_(input.tensor);
  });
}

// Defines the plain form of a factory, and the one that is like another tensor.
#define TESSERA_FACTORY_FORMS(name)                                                      \
  Tensor name(const Shape& shape, const FactoryOptions& options) {                       \
    return name(shape, Layout(), options);                                               \
  }                                                                                      \
  Tensor name##_like(const Tensor& other, const FactoryOptions& options) {               \
    return name(other.shape(), other.layout().resolved(), options_like(other, options)); \
  }

TESSERA_FACTORY_FORMS(empty)
TESSERA_FACTORY_FORMS(zeros)
TESSERA_FACTORY_FORMS(ones)
TESSERA_FACTORY_FORMS(rand)
TESSERA_FACTORY_FORMS(randn)

Tensor full(const Shape& shape, Scalar value, const FactoryOptions& options) {
  return full(shape, value, Layout(), options);
}

Tensor full_like(const Tensor& other, Scalar value, const FactoryOptions& options) {
  return full(other.shape(), value, other.layout().resolved(), options_like(other, options));
}

Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape,
               const FactoryOptions& options) {
  return randint(low, high, shape, Layout(), options);
}

Tensor arange(Scalar start, Scalar end, Scalar step, const FactoryOptions& options) {
  return arange(start, end, step, Layout(), options);
}

Tensor arange(Scalar end, const Layout& layout, const FactoryOptions& options) {
  return arange(0, end, 1, layout, options);
}

Tensor arange(Scalar end, const FactoryOptions& options) {
  return arange(0, end, 1, Layout(), options);
}

Tensor eye(std::int64_t n, const FactoryOptions& options) { return eye(n, Layout(), options); }

}  // namespace tessera
