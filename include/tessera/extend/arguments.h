#pragma once

#include <tessera/error.h>
#include <tessera/extend/schema.h>
#include <tessera/small_vector.h>

#include <memory>
#include <span>
#include <string>

namespace tessera {

/// What planning knows of a `map`'s computation.
struct Body {
  std::uint64_t hash = 0;
  SmallVector<DType, 4> results;
};

/// A run of positions in a call's flat list of tensors, its operands.
struct OperandRange {
  int first = 0;
  int count = 0;
};

/// Whether a plan is shared with other values of this `Scalar`. Those that rules and formulas may
/// treat specially are not: 0, ±1/2, ±1, ±2, 3, and what is not safely finite and non-zero in f32.
bool is_ordinary(Scalar value);

/// The arguments of one call, in the schema's order. Tensors are only counted here.
class Arguments {
 public:
  explicit Arguments(const Schema& schema) : schema_(&schema) {}

  /// Each adds the next argument.
  void add_null();
  void add_tensors(int count);
  void add_number(Scalar value);
  void add_numbers(std::span<const Scalar> values);
  void add_integers(std::span<const std::int64_t> values);
  void add_dtype(DType dtype);
  void add_text(std::string_view text);
  void add_body(std::shared_ptr<const Body> body);
  /// Whether every parameter has an argument.
  bool is_complete() const { return slots_.size() >= schema_->parameters.size(); }
  /// Adds the defaults of the parameters that have no argument yet.
  void add_defaults();
  /// Replaces a single number.
  void set(std::string_view name, Scalar value) { numbers_[number_index(name)] = value; }

  /// The op's schema.
  const Schema& schema() const { return *schema_; }

  /// False for null, and for a name that the schema lacks, so that related ops can share code.
  bool has(std::string_view name) const;
  /// The argument of that name, which must be given and of that type.
  Scalar scalar(std::string_view name) const { return numbers_[number_index(name)]; }
  std::int64_t integer(std::string_view name) const { return scalar(name).as<std::int64_t>(); }
  double real(std::string_view name) const { return scalar(name).as<double>(); }
  bool flag(std::string_view name) const { return scalar(name).as<bool>(); }
  DType dtype(std::string_view name) const { return static_cast<DType>(integer(name)); }
  /// A list; a single integer gives a list of one.
  Dims integers(std::string_view name) const;
  /// A `str`.
  std::string_view text(std::string_view name) const;
  /// The position of a text among `valid`. Throws, naming the nearest, if it is none of them.
  int choice(std::string_view name, std::initializer_list<std::string_view> valid) const;
  /// The one `Body`.
  const std::shared_ptr<const Body>& body() const { return body_; }

  /// The position of a tensor among the operands, or -1 for null or a number.
  int operand(std::string_view name) const;
  /// The positions of a list of tensors.
  OperandRange operands(std::string_view name) const;
  /// The parameter that an operand was given for.
  const Parameter& parameter_of(int operand) const;

  /// All numbers of the call, and the position of one among them.
  std::span<const Scalar> numbers() const { return numbers_; }
  int number_index(std::string_view name) const;
  /// The numbers of one argument.
  std::span<const Scalar> numbers(std::string_view name) const;

  /// Throws unless every argument suits its parameter.
  void check() const;
  /// Adds everything that a plan may depend on.
  void append_key(SmallVector<std::uint64_t, 32>& key) const;
  /// Folds in the values that the key leaves out.
  std::uint64_t hash_numbers(std::uint64_t hash) const;

 private:
  enum class Kind : std::uint8_t { null, tensors, numbers, text, body };
  struct Slot {
    Kind kind;
    int first;
    int count;
  };

  const Slot* find(std::string_view name) const;
  const Slot& slot(std::string_view name, Kind kind) const;

  const Schema* schema_;
  SmallVector<Slot, 10> slots_;
  SmallVector<Scalar, 6> numbers_;
  std::string text_;
  std::shared_ptr<const Body> body_;
  int operand_count_ = 0;
};

}  // namespace tessera
