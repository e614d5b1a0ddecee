#pragma once

#include <tessera/dtype.h>
#include <tessera/shape.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// An op's name, parameters and results, written as
///
///   narrow(Tensor(a) input, int dim, int start, int length) -> Tensor(a)
///   layer_norm(Tensor input, int[] normalized_shape, Tensor? weight=null, float eps=1e-5)
///       -> (Tensor output, Saved statistics)
///   acme::halve_(Tensor(a!) input) -> Tensor(a!)
///
/// `?` allows null. A result with the letter of the first parameter is a view of it. `!` marks an
/// argument that is written to, and the result that is stored there and returned. `Saved` results
/// come last, serve the gradient, and never reach the caller.
namespace tessera {

enum class ParameterType : std::uint8_t {
  tensor,   ///< Tensor
  like,     ///< Like: a tensor that lends its shape and layout, and whose values are never read.
  operand,  ///< Operand: a tensor or a Scalar.
  scalar,   ///< Scalar: a number of any kind, which does not take a new plan when it changes.
  integer,  ///< int
  real,     ///< float
  flag,     ///< bool
  dtype,    ///< DType
  text,     ///< str
  body,     ///< Body: the computation of a `map`.
};

struct Parameter {
  std::string name;
  ParameterType type = ParameterType::tensor;
  bool is_list = false;
  bool is_optional = false;
  char alias = 0;
  bool is_written = false;
  /// JSON, as written.
  std::optional<std::string> default_value;

  /// Whether it is a `Tensor`, a `Like` or an `Operand`.
  bool takes_tensors() const { return type <= ParameterType::operand; }
};

struct Return {
  std::string name;  ///< `output` if none is written.
  bool is_list = false;
  bool is_saved = false;
  char alias = 0;
  /// The parameter that it is stored in, or -1.
  int written_to = -1;
};

struct Schema {
  std::string text;
  std::string name;  ///< With its namespace.
  std::vector<Parameter> parameters;
  std::vector<Return> returns;
  int saved_count = 0;
  std::uint64_t hash = 0;

  /// Whether its results are views of its first argument.
  bool is_view() const { return returns[0].alias != 0 && returns[0].written_to < 0; }
  /// Whether its results are stored in its arguments.
  bool writes_results() const { return returns[0].written_to >= 0; }
};

/// A mistake is answered with its place and its cause.
Schema parse_schema(std::string_view text);

}  // namespace tessera
