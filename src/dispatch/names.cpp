#include "src/dispatch/names.h"

namespace tessera {

std::string operand_name(const Arguments& arguments, int operand) {
  const Parameter& parameter = arguments.parameter_of(operand);
  if (!parameter.is_list) return parameter.name;
  return fmt::format("{}[{}]", parameter.name, operand - arguments.operands(parameter.name).first);
}

std::string result_name(const Schema& schema, int result) {
  const Return& first = schema.returns[0];
  if (first.is_list) return fmt::format("{}[{}]", first.name, result);
  return schema.returns.at(result).name;
}

}  // namespace tessera
