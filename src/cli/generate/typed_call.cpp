#include "src/cli/generate/typed_call.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "src/cli/invocation.h"

namespace tessera::cli {
namespace {

using Words = std::vector<std::string>;

void check_identifier(const std::string& name) {
  constexpr std::string_view kKeywords =
      " alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl"
      " concept const consteval constexpr constinit continue decltype default delete do double else"
      " enum explicit export extern false float for friend goto if inline int long mutable"
      " namespace new noexcept not not_eq nullptr operator or or_eq private protected public"
      " register requires return short signed sizeof static struct switch template this throw true"
      " try typedef typeid typename union unsigned using virtual void volatile while xor xor_eq ";
  require(kKeywords.find(' ' + name + ' ') == std::string_view::npos,
          "'{}' is a keyword of C++: choose another name", name);
}

// `scale_rows_` gives `ScaleRowsInPlace`.
std::string type_name_of(const std::string& name) {
  std::string text;
  for (std::size_t i = 0; i < name.size(); ++i) {
    const bool starts_word = i == 0 || name[i - 1] == '_';
    if (name[i] != '_') text += starts_word ? static_cast<char>(std::toupper(name[i])) : name[i];
  }
  return name.back() == '_' ? text + "InPlace" : text;
}

// Lists of numbers other than integers go as scalars.
std::string type_of(const Parameter& parameter) {
  using enum ParameterType;
  const ParameterType type = parameter.type;
  require(type != body && !(parameter.is_list && (type == dtype || type == text)),
          "the type of '{}' has no form in C++", parameter.name);
  if (parameter.takes_tensors() && parameter.is_list) {
    return parameter.is_optional ? "std::optional<std::vector<tessera::Tensor>>"
                                 : "tessera::TensorListArg";
  }
  if (parameter.takes_tensors()) {
    if (type == operand) return "tessera::Operand";
    return parameter.is_optional ? "tessera::Tensor" : "tessera::TensorArg";
  }
  if (type == integer && parameter.is_list) return "tessera::DimsArg";
  const std::string given = parameter.is_list ? "std::vector<tessera::Scalar>"
                            : type == scalar  ? "tessera::Scalar"
                            : type == integer ? "std::int64_t"
                            : type == real    ? "double"
                            : type == flag    ? "bool"
                            : type == dtype   ? "tessera::DType"
                                              : "std::string";
  return parameter.is_optional ? "std::optional<" + given + '>' : given;
}

std::string number_literal(Scalar number) {
  if (!std::isinf(number.as<double>())) return to_string(number);
  return number.as<double>() < 0 ? "-HUGE_VAL" : "HUGE_VAL";
}

std::string default_of(const Parameter& parameter) {
  const DefaultValue value(parameter);
  const Arguments& args = value.arguments();
  const std::string& name = parameter.name;
  if (!args.has(name)) {
    return parameter.type == ParameterType::integer && parameter.is_list ? "std::nullopt" : "{}";
  }
  if (parameter.type == ParameterType::text) return literal_of(args.text(name));
  if (parameter.type == ParameterType::dtype) {
    return "tessera::" + (args.dtype(name) == boolean ? "boolean" : to_string(args.dtype(name)));
  }
  Words numbers;
  for (const Scalar number : args.numbers(name)) numbers.push_back(number_literal(number));
  if (!parameter.is_list) return numbers[0];
  return fmt::format(
      "{}{{{}}}",
      parameter.type == ParameterType::integer ? "tessera::Dims" : "std::vector<tessera::Scalar>",
      fmt::join(numbers, ", "));
}

// The parameters of a schema, sorted into the places that C++ has for them.
struct Signature {
  explicit Signature(const Schema& schema) {
    Words optional, optional_with_defaults;
    for (const Parameter& parameter : schema.parameters) {
      const std::string& name = parameter.name;
      check_identifier(name);
      require(name != "options" && name != "out" && name != "by_name",
              "the typed call needs the name '{}' itself: choose another", name);
      const std::string type = type_of(parameter);
      const std::string by_position = fmt::format("const {}& {}", type, name);
      const bool is_option = parameter.default_value && !parameter.takes_tensors();
      if (is_option) {
        options.push_back(fmt::format("{} {} = {}", type, name, default_of(parameter)));
      } else if (parameter.default_value) {
        optional.push_back(by_position);
        optional_with_defaults.push_back(by_position + " = " + default_of(parameter));
      } else {
        defined.push_back(by_position);
      }
      passed.push_back(is_option ? "options." + name : name);
    }
    declared = defined;
    defined.insert(defined.end(), optional.begin(), optional.end());
    declared.insert(declared.end(), optional_with_defaults.begin(), optional_with_defaults.end());
    if (schema.is_view() || schema.writes_results() || schema.returns[0].is_list) return;
    options.emplace_back("tessera::Out out = {}");
    passed.emplace_back("options.out");
  }

  Words declared;  // With their defaults.
  Words defined;
  Words options;
  Words passed;  // In the schema's order.
};

std::string struct_of(const std::string& name, const Words& members) {
  return fmt::format("struct {} {{\n  {};\n}};\n\n", name, fmt::join(members, ";\n  "));
}

}  // namespace

TypedCall::TypedCall(const Schema& schema)
    : space(schema.name.substr(0, schema.name.find(':'))),
      name(schema.name.substr(space.size() + 2)),
      identifiers{name, "op_" + name, "describe_" + name} {
  check_identifier(space);
  check_identifier(name);
  Signature signature(schema);
  if (!signature.options.empty()) {
    const std::string& options = identifiers.emplace_back(type_name_of(name) + "Options");
    signature.options.insert(signature.options.begin(), "tessera::ByName by_name = {}");
    declaration = struct_of(options, signature.options);
    signature.defined.push_back(fmt::format("const {}& options", options));
    signature.declared.push_back(signature.defined.back() + " = {}");
  }

  std::string result = "tessera::Tensor";
  std::string returned = "results[0]";
  const int count = static_cast<int>(schema.returns.size()) - schema.saved_count;
  if (schema.returns[0].is_list) {
    result = "std::vector<tessera::Tensor>";
    returned = "{results.begin(), results.end()}";
  } else if (count > 1) {
    result = identifiers.emplace_back(type_name_of(name) + "Results");
    Words members, values;
    for (int i = 0; i < count; ++i) {
      std::string member = schema.returns[i].name;
      check_identifier(member);
      const auto is_alike = [&](const Return& other) { return other.name == member; };
      if (std::count_if(schema.returns.begin(), schema.returns.end(), is_alike) > 1) {
        member += std::to_string(i);
      }
      members.push_back("tessera::Tensor " + member);
      values.push_back(fmt::format("results[{}]", i));
    }
    declaration += struct_of(result, members);
    returned = fmt::format("{{{}}}", fmt::join(values, ", "));
  }

  declaration += fmt::format("/// `{}`\n{} {}({});\n", schema.text, result, name,
                             fmt::join(signature.declared, ", "));
  definition = fmt::format(
      "{} {}({}) {{\n  return [](const tessera::Tensors& results) -> {} {{ return {}; }}(\n"
      "      ::{}::op_{}().all({}));\n}}\n",
      result, name, fmt::join(signature.defined, ", "), result, returned, space, name,
      fmt::join(signature.passed, ", "));
}

std::string literal_of(std::string_view text) {
  std::string literal = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') literal += '\\';
    literal += c;
  }
  return literal + '"';
}

}  // namespace tessera::cli
