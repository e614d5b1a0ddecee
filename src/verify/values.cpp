#include "src/verify/values.h"

#include <tessera/extend/op.h>
#include <tessera/extend/spec.h>
#include <tessera/factories.h>

#include <bit>
#include <cmath>

#include "src/layout/hash.h"

namespace tessera::verify {
namespace {

// Room for sums in any order, and for functions that are good to a few units in the last place.
double default_tolerance(DType dtype) {
  return dtype == f64 ? 1e-10 : dtype == f32 ? 2e-5 : dtype == f16 ? 4e-3 : 3e-2;
}

void flatten_into(Values& values, const Json& nested, const Shape& nesting, int depth) {
  if (depth < nesting.rank()) {
    if (std::ssize(nested.items()) != nesting[depth]) {
      nested.refuse(fmt::format("a list of {}, as the first one is", nesting[depth]));
    }
    for (const Json& item : nested.items()) flatten_into(values, item, nesting, depth + 1);
  } else if (is_floating(values.dtype)) {
    values.reals.push_back(nested.real());
  } else {
    values.integers.push_back(nested.scalar().dtype() == boolean ? nested.flag()
                                                                 : nested.integer());
  }
}

Dims position_of(std::int64_t index, const Shape& shape) {
  Dims position(shape.size());
  for (int dim = shape.rank() - 1; dim >= 0; --dim) {
    position[dim] = index % shape[dim];
    index /= shape[dim];
  }
  return position;
}

Scalar element(const Values& values, std::int64_t index) {
  if (is_floating(values.dtype)) return values.reals[index];
  return values.integers[index];
}

bool is_close(double got, double want, double relative, double absolute) {
  if (std::isnan(want)) return std::isnan(got);
  if (std::isinf(want) || std::isinf(got)) return got == want;
  return std::abs(got - want) <= absolute + relative * std::abs(want);
}

}  // namespace

Values read_values(const Tensor& tensor) {
  Values values{tensor.shape(), tensor.dtype()};
  if (is_floating(values.dtype)) {
    values.reals = tensor.to_vector<double>();
  } else {
    values.integers = tensor.to_vector<std::int64_t>();
  }
  return values;
}

Values read_input(const Tensor& tensor) {
  Values values = read_values(tensor);
  if (!tensor.is_contiguous()) values.strides = strides_of(tensor);
  return values;
}

Values zero_values(const Shape& shape, DType dtype) {
  return {shape, dtype, std::vector<double>(shape.numel())};
}

Values inline_values(const Json& description) {
  const Json& nested = description.at("values");
  Shape nesting;
  for (const Json* level = &nested; level != nullptr && level->is_list();) {
    nesting.push_back(std::ssize(level->items()));
    level = level->items().empty() ? nullptr : &level->items()[0];
  }
  const Json* shape = description.find("shape");
  const Json* dtype = description.find("dtype");
  const Spec spec = make_spec(shape != nullptr ? shape->integers() : nesting,
                              dtype != nullptr ? parse_dtype(dtype->text()) : f32, {});
  Values given{spec->shape, spec->dtype};
  flatten_into(given, nested, nesting, 0);
  require(spec->numel() == nesting.numel(), "shape {} has {} elements, but 'values' has {}",
          spec->shape, spec->numel(), nesting.numel());

  const FactoryOptions options{.dtype = given.dtype, .device = Device::cpu};
  Values rounded =
      read_values(is_floating(given.dtype) ? tensor(given.reals, given.shape, options)
                                           : tensor(given.integers, given.shape, options));
  if (rounded.integers != given.integers) {
    nested.refuse(fmt::format("within the range of {}", given.dtype));
  }
  return rounded;
}

std::uint64_t mix_values(std::uint64_t hash, const Values& values) {
  for (const double value : values.reals) hash = mix(hash, std::bit_cast<std::uint64_t>(value));
  return mix_all(hash, values.integers);
}

double Tolerance::relative_for(DType dtype) const {
  return relative.value_or(default_tolerance(dtype));
}

double Tolerance::absolute_for(DType dtype) const {
  return absolute.value_or(default_tolerance(dtype));
}

void expect_same_type(std::string_view what, const Values& got, const Values& want) {
  require(got.shape == want.shape && got.dtype == want.dtype, "{} is {}{}, but should be {}{}",
          what, got.dtype, got.shape, want.dtype, want.shape);
}

void expect_close(std::string_view what, const Values& got, const Values& want,
                  const Tolerance& tolerance) {
  expect_same_type(what, got, want);
  const double relative = tolerance.relative_for(want.dtype);
  const double absolute = tolerance.absolute_for(want.dtype);
  const std::int64_t count = want.shape.numel();
  std::int64_t first = 0;
  std::int64_t wrong = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const bool is_right = is_floating(want.dtype)
                              ? is_close(got.reals[i], want.reals[i], relative, absolute)
                              : got.integers[i] == want.integers[i];
    if (!is_right && wrong++ == 0) first = i;
  }
  if (wrong == 0) return;
  const std::string allowed =
      is_floating(want.dtype) ? fmt::format(" by more than {} + {} |x|", absolute, relative) : "";
  fail("{} at {} is {}, but should be {} ({} of {} elements differ{})", what,
       position_of(first, want.shape), element(got, first), element(want, first), wrong, count,
       allowed);
}

}  // namespace tessera::verify
