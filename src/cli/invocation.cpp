#include "src/cli/invocation.h"

#include <tessera/ops/pointwise.h>

#include <algorithm>

#include "src/layout/spelling.h"

namespace tessera::cli {
namespace {

Scalar number_for(const Parameter& parameter, const Json& value) {
  if (parameter.type == ParameterType::integer) return value.integer();
  if (parameter.type == ParameterType::flag) return value.flag();
  if (parameter.type == ParameterType::real) return value.real();
  return value.scalar();
}

}  // namespace

DefaultValue::DefaultValue(const Parameter& parameter) : arguments_(schema_) {
  schema_.parameters = {parameter};
  arguments_.add_defaults();
}

Invocation::Invocation(std::string_view op, const Json& args)
    : op_(&find_op(op)), arguments_(op_->schema()) {
  const Schema& schema = arguments_.schema();
  std::vector<std::string> names;
  for (const Parameter& parameter : schema.parameters) names.push_back(parameter.name);
  for (const Json& given : args.members()) {
    if (std::find(names.begin(), names.end(), given.key()) == names.end()) {
      fail("{} has no parameter '{}'; {}\n  {}", op, given.key(), suggest(given.key(), names),
           schema.text);
    }
  }
  for (const Parameter& parameter : schema.parameters) {
    const Json* given = args.find(parameter.name);
    require(given != nullptr || parameter.default_value, "{} needs a value for '{}'\n  {}", op,
            parameter.name, schema.text);
    given != nullptr ? add(parameter, *given) : add_default(parameter);
  }
}

void Invocation::add(const Parameter& parameter, const Json& value) {
  require(parameter.type != ParameterType::body, "{} is only for other ops to call", op_->name());
  if (value.is_null()) {
    require(parameter.is_optional, "'{}' of {} cannot be null", parameter.name, op_->name());
    arguments_.add_null();
  } else if (parameter.type == ParameterType::dtype) {
    arguments_.add_dtype(parse_dtype(value.text()));
  } else if (parameter.type == ParameterType::text) {
    arguments_.add_text(value.text());
  } else if (!parameter.takes_tensors() ||
             (parameter.type == ParameterType::operand && value.is_scalar())) {
    add_numbers(parameter, value);
  } else {
    const std::vector<Json> tensors = parameter.is_list ? value.items() : std::vector{value};
    for (const Json& tensor : tensors) {
      if (tensor.is_scalar() || tensor.is_list()) tensor.refuse("a tensor");
      operands_.push_back(tensor);
    }
    arguments_.add_tensors(static_cast<int>(tensors.size()));
  }
}

void Invocation::add_default(const Parameter& parameter) {
  const DefaultValue value(parameter);
  const Arguments& alone = value.arguments();
  if (!alone.has(parameter.name)) return arguments_.add_null();
  if (parameter.type == ParameterType::text) return arguments_.add_text(alone.text(parameter.name));
  arguments_.add_numbers(alone.numbers(parameter.name));
}

void Invocation::add_numbers(const Parameter& parameter, const Json& value) {
  if (!parameter.is_list) return arguments_.add_number(number_for(parameter, value));
  std::vector<Scalar> numbers;
  for (const Json& item : value.is_list() ? value.items() : std::vector{value}) {
    numbers.push_back(number_for(parameter, item));
  }
  arguments_.add_numbers(numbers);
}

std::vector<Tensor> Invocation::operator()(std::span<const Tensor> operands) const {
  Call call(*op_);
  call.args = arguments_;
  call.operands.append(operands.begin(), operands.end());
  const Tensors results = dispatch(call);
  return {results.begin(), results.end()};
}

Tensor random_tensor(const Json& description, const Shape& shape, Generator& generator,
                     Device device) {
  const Json* named = description.find("dtype");
  const DType dtype = named != nullptr ? parse_dtype(named->text()) : f32;
  const Json* low = description.find("low");
  const Json* high = description.find("high");
  const FactoryOptions options{
      .dtype = is_floating(dtype) ? dtype : i64, .device = device, .generator = &generator};
  if (!is_floating(dtype)) {
    const std::int64_t first = low != nullptr ? low->integer() : 0;
    return randint(first, high != nullptr ? high->integer() : 2, shape, options).to(dtype);
  }
  if (low == nullptr && high == nullptr) return randn(shape, options);
  const double first = low != nullptr ? low->real() : 0;
  return rand(shape, options) * (description.at("high").real() - first) + first;
}

}  // namespace tessera::cli
