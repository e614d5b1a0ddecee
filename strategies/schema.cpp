#include "strategies/schema.h"

#include "src/layout/hash.h"
#include "src/layout/scanner.h"

namespace tessera {
namespace {

char read_alias(Scanner& in) {
  if (!in.accept("(")) return 0;
  const std::string_view letter = in.word();
  if (letter.size() != 1) in.refuse("an alias is one letter");
  in.expect(")");
  return letter[0];
}

std::string read_default(Scanner& in) {
  if (in.accept("\"")) return fmt::format("\"{}\"", in.until('"'));
  if (in.accept("[")) return fmt::format("[{}]", in.until(']'));
  const std::vector<std::string> words = {"null", "true", "false"};
  if (in.at_letter()) return words[in.one_of("default", words)];
  return std::string(in.number_as_written());
}

Parameter read_parameter(Scanner& in) {
  Parameter parameter;
  parameter.type =
      static_cast<ParameterType>(in.one_of("type", {"Tensor", "Like", "Operand", "Scalar", "int",
                                                    "float", "bool", "DType", "str", "Body"}));
  parameter.alias = read_alias(in);
  parameter.is_list = in.accept("[]");
  parameter.is_optional = in.accept("?");
  parameter.name = in.word();
  if (in.accept("=")) parameter.default_value = read_default(in);
  return parameter;
}

Return read_return(Scanner& in, const Schema& schema) {
  Return result;
  result.is_saved = in.one_of("result type", {"Tensor", "Saved"}) == 1;
  if (!result.is_saved && schema.saved_count > 0) in.refuse("Saved results come last");
  result.alias = read_alias(in);
  if (result.alias != 0 && result.alias != schema.parameters[0].alias) {
    in.refuse("a view's letter must be that of the first parameter");
  }
  result.is_list = in.accept("[]");
  result.name = in.at_letter() ? in.word() : "output";
  return result;
}

}  // namespace

Schema parse_schema(std::string_view text) {
  Scanner in("schema", text);
  Schema schema;
  schema.text = text;
  schema.name = in.word();
  schema.hash = hash_bytes(schema.name);
  in.expect("(");
  do schema.parameters.push_back(read_parameter(in));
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
