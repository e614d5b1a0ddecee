#include "src/layout/json.h"

#include <nlohmann/json.hpp>
#include <tessera/error.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "src/layout/spelling.h"

namespace tessera {
namespace {

constexpr std::size_t kDeepest = 64;
// A value of two bytes takes over a hundred here, so a limit on the text alone would be too loose.
constexpr std::size_t kMostValues = 4'000'000;
constexpr std::size_t kMostQuoted = 60;

bool names_a_number(std::string_view text) {
  return text == "inf" || text == "-inf" || text == "nan";
}

std::string quote(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

// Receives the parser's events.
class JsonBuilder {
 public:
  explicit JsonBuilder(std::string_view text) : text_(text) {}

  bool null() { return add({}); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) {
    const bool fits = value <= std::uint64_t{std::numeric_limits<std::int64_t>::max()};
    return fits ? add(value) : add(static_cast<double>(value));
  }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& text) { return add(std::move(text)); }
  static bool binary(nlohmann::json::binary_t& /*bytes*/) { return false; }
  bool key(std::string& key) {
    key_ = std::move(key);
    return true;
  }
  bool start_array(std::size_t /*size*/) { return open(Json::list()); }
  bool start_object(std::size_t /*size*/) { return open(Json::object()); }
  bool end_array() {
    open_.pop_back();
    return true;
  }
  bool end_object() {
    std::vector<std::string_view> keys;
    for (const Json& member : open_.back()->children_) keys.push_back(member.key_);
    std::sort(keys.begin(), keys.end());
    const auto repeated = std::adjacent_find(keys.begin(), keys.end());
    if (repeated != keys.end())
      fail("bad JSON: the key '{:.{}}' is repeated", *repeated, kMostQuoted);
    return end_array();
  }
  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const std::exception& error) const {
    // The library's message starts with its own codes, and may quote a token of any length.
    std::string_view cause = error.what();
    const std::size_t dash = cause.find(" - ");
    cause.remove_prefix(dash == std::string_view::npos ? cause.find("] ") + 2 : dash + 3);
    const std::size_t place = std::min(position - 1, text_.size());
    const std::size_t first = place - std::min(place, kMostQuoted);
    std::string shown(text_.substr(first, 2 * kMostQuoted));
    std::replace_if(
        shown.begin(), shown.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
    fail("bad JSON: {}\n  {}\n  {:>{}}", cause.substr(0, cause.find("; last read")), shown, '^',
         place - first + 1);
  }

  Json result() { return std::move(root_.children_[0]); }

 private:
  bool add(Json value) {
    require(++value_count_ <= kMostValues, "bad JSON: it has more than {} values", kMostValues);
    Json& parent = *open_.back();
    value.key_ = parent.is_object() ? key_ : parent.key_.substr(0, kMostQuoted);
    parent.children_.push_back(std::move(value));
    return true;
  }
  bool open(Json container) {
    require(open_.size() <= kDeepest, "bad JSON: it is nested more than {} deep", kDeepest);
    add(std::move(container));
    open_.push_back(&open_.back()->children_.back());
    return true;
  }

  std::string_view text_;
  std::string key_;
  std::size_t value_count_ = 0;
  Json root_ = Json::list();
  std::vector<Json*> open_ = {&root_};
};

Json::Json(const Dims& integers) : kind_(Kind::list), children_(integers.begin(), integers.end()) {}

Json Json::list(std::vector<Json> items) {
  Json result;
  result.kind_ = Kind::list;
  result.children_ = std::move(items);
  return result;
}

Json Json::object(std::initializer_list<std::pair<std::string_view, Json>> members) {
  Json result;
  result.kind_ = Kind::object;
  for (const auto& [key, value] : members) result.add(key, value);
  return result;
}

void Json::add(Json item) { add(key_, std::move(item)); }

void Json::add(std::string_view key, Json value) {
  value.key_ = key;
  children_.push_back(std::move(value));
}

void Json::refuse(std::string_view expected) const {
  const std::string name = key_.empty() ? "this" : fmt::format("'{:.{}}'", key_, kMostQuoted);
  const std::string value = to_string(*this);
  fail("{} should be {}, but is {:.{}}{}", name, expected, value, kMostQuoted,
       value.size() > kMostQuoted ? "..." : "");
}

bool Json::is_scalar() const { return kind_ == Kind::scalar || names_a_number(text_); }

Scalar Json::scalar() const {
  if (!is_scalar()) refuse("a number");
  return is_text() ? Scalar(std::stod(text_)) : scalar_;
}

bool Json::flag() const {
  if (kind_ != Kind::scalar || scalar_.dtype() != boolean) refuse("true or false");
  return scalar_.as<bool>();
}

std::int64_t Json::integer() const {
  if (kind_ != Kind::scalar || scalar_.dtype() != i64) refuse("a whole number");
  return scalar_.as<std::int64_t>();
}

Dims Json::integers() const {
  Dims values;
  for (const Json& item : items()) values.push_back(item.integer());
  return values;
}

const std::string& Json::text() const {
  if (!is_text()) refuse("a text in quotes");
  return text_;
}

const std::vector<Json>& Json::items() const {
  if (!is_list()) refuse("a list");
  return children_;
}

const std::vector<Json>& Json::members() const {
  if (!is_object()) refuse("an object");
  return children_;
}

const Json* Json::find(std::string_view key) const {
  for (const Json& member : members()) {
    if (member.key_ == key) return &member;
  }
  return nullptr;
}

const Json& Json::at(std::string_view key) const {
  const Json* member = find(key);
  if (member == nullptr) fail("'{}' is missing{}", key, key_.empty() ? "" : " from '" + key_ + "'");
  return *member;
}

void Json::allow_only(const std::vector<std::string>& valid) const {
  for (const Json& member : members()) {
    if (std::find(valid.begin(), valid.end(), member.key_) == valid.end()) {
      fail("unknown key '{:.{}}'; {}", member.key_, kMostQuoted, suggest(member.key_, valid));
    }
  }
}

std::string to_string(const Json& value) {
  if (value.is_null()) return "null";
  if (value.is_text()) return quote(value.text_);
  if (value.is_scalar()) {
    const std::string number = to_string(value.scalar_);
    return std::isfinite(value.real()) ? number : quote(number);
  }
  std::string text;
  for (const Json& child : value.children_) {
    if (!text.empty()) text += ',';
    if (value.is_object()) text += quote(child.key_) + ':';
    text += to_string(child);
  }
  return value.is_object() ? '{' + text + '}' : '[' + text + ']';
}

Json parse_json(std::string_view text) {
  JsonBuilder builder(text);
  nlohmann::json::sax_parse(text.begin(), text.end(), &builder);
  return builder.result();
}

}  // namespace tessera
