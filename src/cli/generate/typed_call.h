#pragma once

#include <tessera/extend/schema.h>

namespace tessera::cli {

// The C++ of a custom op's call: required arguments and tensors by position, the rest in a struct.
struct TypedCall {
  // Throws if C++ cannot say what the schema does.
  explicit TypedCall(const Schema& schema);

  std::string space;
  std::string name;
  // All that it declares in its namespace.
  std::vector<std::string> identifiers;
  // For the header, and for the source, which has a function `op_<name>()`.
  std::string declaration;
  std::string definition;
};

// `text` as a string literal.
std::string literal_of(std::string_view text);

}  // namespace tessera::cli
