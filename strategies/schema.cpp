#include <tessera/extend/arguments.h>
#include <tessera/extend/schema.h>

#include <tuple>

#include "src/layout/hash.h"
#include "src/layout/scanner.h"

namespace tessera {
namespace {

constexpr std::size_t kMostParametersOrResults = 256;

// `(a)`, or `(a!)` for what is written to.
std::pair<char, bool> read_alias(Scanner& in) {
  if (!in.accept("(")) return {0, false};
  const std::string_view letter = in.word();
  if (letter.size() != 1) in.refuse("an alias is one letter");
  const bool is_written = in.accept("!");
  in.expect(")");
  return {letter[0], is_written};
}

std::string read_default(Scanner& in) {
  if (in.accept("\"")) return fmt::format("\"{}\"", in.until('"'));
  if (in.accept("[")) return fmt::format("[{}]", in.until(']'));
  const std::vector<std::string> words = {"null", "true", "false", "inf"};
  if (in.at_letter()) return words[in.one_of("default", words)];
  return std::string(in.number_as_written());
}

// Reads it as a call would, so that a mistake does not wait for the first call that leaves it out.
void try_default(const Scanner& in, const Parameter& parameter) {
  Schema alone;
  alone.text = "this op";
  alone.parameters = {Parameter{}, parameter};
  Arguments arguments(alone);
  arguments.add_tensors(1);
  try {
    arguments.add_defaults();
    arguments.check();
  } catch (const Error& error) {
    const std::string_view cause = error.what();
    in.refuse(fmt::format("this default does not suit '{}': {}", parameter.name,
                          cause.substr(0, cause.find('\n'))));
  }
}

bool default_suits(const Parameter& parameter) {
  const std::string& value = *parameter.default_value;
  if (value == "null") return parameter.is_optional;
  if (value[0] == '[') return parameter.is_list && !parameter.takes_tensors();
  const bool is_text =
      parameter.type == ParameterType::text || parameter.type == ParameterType::dtype;
  if (is_text || value[0] == '"') return is_text && value[0] == '"';
  if (parameter.type == ParameterType::integer)
    return value.find_first_not_of("-0123456789") == std::string::npos;
  if (parameter.type == ParameterType::flag) return value == "true" || value == "false";
  return parameter.type >= ParameterType::operand;
}

Parameter read_parameter(Scanner& in, const Schema& schema) {
  if (schema.parameters.size() == kMostParametersOrResults)
    in.refuse(fmt::format("an op has at most {} parameters", kMostParametersOrResults));
  Parameter parameter;
  parameter.type =
      static_cast<ParameterType>(in.one_of("type", {"Tensor", "Like", "Operand", "Scalar", "int",
                                                    "float", "bool", "DType", "str", "Body"}));
  std::tie(parameter.alias, parameter.is_written) = read_alias(in);
  parameter.is_list = in.accept("[]");
  if (parameter.alias != 0 && (parameter.type != ParameterType::tensor || parameter.is_list)) {
    in.refuse("only a single Tensor can be viewed or written to");
  }
  parameter.is_optional = in.accept("?");
  parameter.name = in.word();
  for (const Parameter& earlier : schema.parameters) {
    if (earlier.name == parameter.name) in.refuse("an earlier parameter has this name");
    if (earlier.alias != 0 && earlier.alias == parameter.alias)
      in.refuse("an earlier parameter has its letter");
  }
  if (!in.accept("=")) return parameter;
  parameter.default_value = read_default(in);
  if (!default_suits(parameter))
    in.refuse(fmt::format("this default does not suit '{}'", parameter.name));
  try_default(in, parameter);
  return parameter;
}

Return read_return(Scanner& in, const Schema& schema) {
  if (schema.returns.size() == kMostParametersOrResults)
    in.refuse(fmt::format("an op has at most {} results", kMostParametersOrResults));
  Return result;
  result.is_saved = in.one_of("result type", {"Tensor", "Saved"}) == 1;
  if (result.is_saved && schema.returns.empty())
    in.refuse("Saved results come last, after at least one Tensor");
  if (!result.is_saved && schema.saved_count > 0) in.refuse("Saved results come last");
  const auto [alias, is_written] = read_alias(in);
  result.alias = alias;
  const auto named =
      std::find_if(schema.parameters.begin(), schema.parameters.end(),
                   [&](const Parameter& given) { return given.alias == result.alias; });
  if (alias != 0 && (named == schema.parameters.end() || named->is_written != is_written)) {
    in.refuse(fmt::format("no parameter is marked ({}{})", alias, is_written ? "!" : ""));
  }
  if (alias != 0 && named->is_optional)
    in.refuse(fmt::format("'{}' may be null, so no result can be in it", named->name));
  if (alias != 0 && !is_written && named != schema.parameters.begin()) {
    in.refuse("a view must be of the first parameter");
  }
  if (is_written) result.written_to = static_cast<int>(named - schema.parameters.begin());
  result.is_list = in.accept("[]");
  if (!schema.returns.empty()) {
    const Return& first = schema.returns[0];
    if (first.is_list || result.is_list) in.refuse("a list must be the only result");
    if (!result.is_saved &&
        ((first.alias != 0) != (alias != 0) || (first.written_to >= 0) != is_written)) {
      in.refuse("the results must all be new, all be views or all be written");
    }
  }
  result.name = in.at_letter() ? in.word() : "output";
  return result;
}

}  // namespace

Schema parse_schema(std::string_view text) {
  Scanner in("schema", text);
  Schema schema;
  schema.text = text;
  schema.name = in.word();
  if (in.accept("::")) schema.name += "::" + std::string(in.word());
  schema.hash = hash_bytes(schema.name);
  in.expect("(");
  do schema.parameters.push_back(read_parameter(in, schema));
  while (in.accept(","));
  in.expect(")");
  in.expect("->");
  const bool has_several = in.accept("(");
  do {
    schema.returns.push_back(read_return(in, schema));
    schema.saved_count += schema.returns.back().is_saved ? 1 : 0;
  } while (has_several && in.accept(","));
  if (has_several) in.expect(")");
  in.expect_end();
  return schema;
}

}  // namespace tessera
