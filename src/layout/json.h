#pragma once

#include <tessera/dtype.h>
#include <tessera/shape.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tessera {

// A JSON value that knows the key it stands under, so that a wrong type is reported by name.
// Members keep their order. The numbers that JSON lacks are the texts "inf", "-inf" and "nan".
class Json {
 public:
  Json() = default;
  template <class T>
  requires std::is_arithmetic_v<T> Json(T number) : kind_(Kind::scalar), scalar_(number) {}
  Json(std::string text) : kind_(Kind::text), text_(std::move(text)) {}
  Json(const char* text) : Json(std::string(text)) {}
  Json(const Dims& integers);
  static Json list(std::vector<Json> items = {});
  static Json object(std::initializer_list<std::pair<std::string_view, Json>> members = {});

  // Adds to a list, or to an object.
  void add(Json item);
  void add(std::string_view key, Json value);

  bool is_null() const { return kind_ == Kind::null; }
  // A number or a bool.
  bool is_scalar() const;
  bool is_text() const { return kind_ == Kind::text; }
  bool is_list() const { return kind_ == Kind::list; }
  bool is_object() const { return kind_ == Kind::object; }

  // These throw if the value is of another type.
  Scalar scalar() const;
  bool flag() const;
  std::int64_t integer() const;
  double real() const { return scalar().as<double>(); }
  Dims integers() const;
  const std::string& text() const;
  const std::vector<Json>& items() const;
  const std::vector<Json>& members() const;

  // The key of a member. The items of a list share the list's.
  const std::string& key() const { return key_; }
  // Null if the object has no such member.
  const Json* find(std::string_view key) const;
  const Json& at(std::string_view key) const;
  // Throws, naming the nearest, if the object has a key that is not among `valid`.
  void allow_only(const std::vector<std::string>& valid) const;
  // Throws `'key' should be <expected>, but is <value>`.
  [[noreturn]] void refuse(std::string_view expected) const;

  // On one line, without spaces.
  friend std::string to_string(const Json& value);

 private:
  friend class JsonBuilder;
  enum class Kind : std::uint8_t { null, scalar, text, list, object };

  Kind kind_ = Kind::null;
  Scalar scalar_;
  std::string key_;
  std::string text_;
  std::vector<Json> children_;
};

// Refuses a key that is repeated. A mistake in the syntax is answered with its place.
Json parse_json(std::string_view text);

}  // namespace tessera

TESSERA_PRINTS_AS_TEXT(tessera::Json);
