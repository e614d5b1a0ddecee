#pragma once

#include <tessera/extend/op.h>
#include <tessera/factories.h>

#include <span>

#include "src/dispatch/names.h"
#include "src/layout/json.h"

namespace tessera::cli {

// A parameter's default, read as a call reads it.
class DefaultValue {
 public:
  explicit DefaultValue(const Parameter& parameter);
  DefaultValue(const DefaultValue&) = delete;
  DefaultValue& operator=(const DefaultValue&) = delete;

  // They hold it alone.
  const Arguments& arguments() const { return arguments_; }

 private:
  Schema schema_;
  Arguments arguments_;
};

// A call of a registered op by name, with its arguments in JSON, before its tensors are made.
class Invocation {
 public:
  // `args` maps names to values. Those that are left out take the schema's defaults.
  Invocation(std::string_view op, const Json& args);

  const Op& op() const { return *op_; }
  const Arguments& arguments() const { return arguments_; }
  // What stands for each operand in `args`.
  const std::vector<Json>& operands() const { return operands_; }

  std::vector<Tensor> operator()(std::span<const Tensor> operands) const;

 private:
  void add(const Parameter& parameter, const Json& value);
  void add_default(const Parameter& parameter);
  void add_numbers(const Parameter& parameter, const Json& value);

  const Op* op_;
  Arguments arguments_;
  std::vector<Json> operands_;
};

// A plain tensor, drawn as `{"dtype":"f32","low":0,"high":5}` says. Without bounds, floats are
// standard normal and integers are 0 or 1.
Tensor random_tensor(const Json& description, const Shape& shape, Generator& generator,
                     Device device = Device::cpu);

}  // namespace tessera::cli
