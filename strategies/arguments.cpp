#include <tessera/extend/arguments.h>

#include <cmath>

#include "src/layout/hash.h"
#include "src/layout/scanner.h"
#include "src/layout/spelling.h"

namespace tessera {
namespace {

std::uint64_t bits_of(Scalar value) {
  return value.dtype() == f64 ? std::bit_cast<std::uint64_t>(value.as<double>())
                              : value.as<std::int64_t>();
}

Scalar read_scalar(Scanner& in) {
  if (in.accept("inf")) return HUGE_VAL;
  if (in.at_letter()) return in.one_of("value", {"false", "true"}) == 1;
  const std::string text(in.number_as_written());
  Scanner number("default", text);
  if (text.find_first_not_of("-0123456789") != std::string::npos) return number.real();
  return number.integer(INT64_MIN, INT64_MAX);
}

bool takes_any_number(const Parameter& parameter) {
  return parameter.type == ParameterType::operand || parameter.type == ParameterType::scalar;
}

}  // namespace

bool is_ordinary(Scalar value) {
  const double number = value.as<double>();
  const double size = std::abs(number);
  return size > 1e-30 && size < 1e30 && size != 0.5 && size != 1 && size != 2 && number != 3;
}

void Arguments::add_null() { slots_.push_back({Kind::null, 0, 0}); }

void Arguments::add_tensors(int count) {
  slots_.push_back({Kind::tensors, operand_count_, count});
  operand_count_ += count;
}

void Arguments::add_number(Scalar value) {
  slots_.push_back({Kind::numbers, static_cast<int>(numbers_.size()), 1});
  numbers_.push_back(value);
}

void Arguments::add_numbers(std::span<const Scalar> values) {
  slots_.push_back(
      {Kind::numbers, static_cast<int>(numbers_.size()), static_cast<int>(values.size())});
  numbers_.append(values.begin(), values.end());
}

void Arguments::add_integers(std::span<const std::int64_t> values) {
  slots_.push_back(
      {Kind::numbers, static_cast<int>(numbers_.size()), static_cast<int>(values.size())});
  numbers_.append(values.begin(), values.end());
}

void Arguments::add_dtype(DType dtype) { add_number(static_cast<int>(dtype)); }

void Arguments::add_text(std::string_view text) {
  slots_.push_back({Kind::text, static_cast<int>(text_.size()), static_cast<int>(text.size())});
  text_ += text;
}

void Arguments::add_body(std::shared_ptr<const Body> body) {
  slots_.push_back({Kind::body, 0, 1});
  body_ = std::move(body);
}

void Arguments::add_defaults() {
  while (!is_complete()) {
    const Parameter& parameter = schema_->parameters[slots_.size()];
    require(parameter.default_value.has_value(), "'{}' is missing in a call of {}", parameter.name,
            schema_->text);
    Scanner in("default", *parameter.default_value);
    if (in.accept("null")) {
      add_null();
    } else if (in.accept("\"")) {
      const std::string_view text = in.until('"');
      parameter.type == ParameterType::dtype ? add_dtype(parse_dtype(text)) : add_text(text);
    } else {
      SmallVector<Scalar, 4> values;
      for (in.accept("["); !in.at_end() && !in.accept("]"); in.accept(","))
        values.push_back(read_scalar(in));
      add_numbers(values);
    }
  }
}

const Arguments::Slot* Arguments::find(std::string_view name) const {
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const std::string& candidate = schema_->parameters[i].name;
    if (candidate[0] == name[0] && candidate == name) return &slots_[i];
  }
  return nullptr;
}

const Arguments::Slot& Arguments::slot(std::string_view name, Kind kind) const {
  const Slot* found = find(name);
  require(found != nullptr && found->kind == kind, "there is no such argument '{}' in {}", name,
          schema_->text);
  return *found;
}

bool Arguments::has(std::string_view name) const {
  const Slot* found = find(name);
  return found != nullptr && found->kind != Kind::null;
}

int Arguments::number_index(std::string_view name) const { return slot(name, Kind::numbers).first; }

std::span<const Scalar> Arguments::numbers(std::string_view name) const {
  const Slot& list = slot(name, Kind::numbers);
  return numbers().subspan(list.first, list.count);
}

Dims Arguments::integers(std::string_view name) const {
  const Slot& list = slot(name, Kind::numbers);
  Dims values(list.count);
  for (int i = 0; i < list.count; ++i) values[i] = numbers_[list.first + i].as<std::int64_t>();
  return values;
}

std::string_view Arguments::text(std::string_view name) const {
  const Slot& found = slot(name, Kind::text);
  return std::string_view(text_).substr(found.first, found.count);
}

int Arguments::choice(std::string_view name, std::initializer_list<std::string_view> valid) const {
  const auto* found = std::find(valid.begin(), valid.end(), text(name));
  if (found == valid.end()) {
    fail("unknown {} '{}'; {}", name, text(name),
         suggest(text(name), {valid.begin(), valid.end()}));
  }
  return static_cast<int>(found - valid.begin());
}

int Arguments::operand(std::string_view name) const {
  const Slot* found = find(name);
  return found != nullptr && found->kind == Kind::tensors ? found->first : -1;
}

OperandRange Arguments::operands(std::string_view name) const {
  const Slot& list = slot(name, Kind::tensors);
  return {list.first, list.count};
}

const Parameter& Arguments::parameter_of(int operand) const {
  const Slot* holder = std::find_if(slots_.begin(), slots_.end(), [&](const Slot& slot) {
    return slot.kind == Kind::tensors && operand < slot.first + slot.count;
  });
  return schema_->parameters[holder - slots_.begin()];
}

void Arguments::check() const {
  require(slots_.size() == schema_->parameters.size(), "got {} arguments for {}", slots_.size(),
          schema_->text);
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const Parameter& parameter = schema_->parameters[i];
    const Slot& given = slots_[i];
    if (given.kind == Kind::null) {
      require(parameter.is_optional, "'{}' is {}", parameter.name,
              parameter.takes_tensors() ? "an undefined tensor" : "missing");
      continue;
    }
    const Kind expected = parameter.type == ParameterType::text   ? Kind::text
                          : parameter.type == ParameterType::body ? Kind::body
                          : parameter.takes_tensors()             ? Kind::tensors
                                                                  : Kind::numbers;
    bool suits =
        given.kind == expected || (given.kind == Kind::numbers && takes_any_number(parameter));
    suits &= parameter.is_list || given.kind == Kind::text || given.count == 1;
    for (int j = 0; suits && parameter.type == ParameterType::integer && j < given.count; ++j) {
      suits = numbers_[given.first + j].dtype() == i64;
    }
    require(suits, "'{}' has the wrong type for {}", parameter.name, schema_->text);
  }
  require(operand_count_ > 0, "expected at least one tensor");
}

void Arguments::append_key(SmallVector<std::uint64_t, 32>& key) const {
  constexpr std::uint64_t kOrdinary = 1 << 8;
  key.push_back(schema_->hash);
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const Slot& given = slots_[i];
    key.push_back(std::uint64_t(given.count) << 8 | std::uint64_t(given.kind));
    if (given.kind == Kind::text)
      key.push_back(hash_bytes({&text_[given.first], std::size_t(given.count)}));
    if (given.kind == Kind::body) key.push_back(body_->hash);
    if (given.kind != Kind::numbers) continue;
    const bool may_vary =
        i < schema_->parameters.size() && takes_any_number(schema_->parameters[i]);
    for (const Scalar value : numbers().subspan(given.first, given.count)) {
      const bool varies = may_vary && is_ordinary(value);
      key.push_back(std::uint64_t(value.dtype()) | (varies ? kOrdinary : 0));
      if (!varies) key.push_back(bits_of(value));
    }
  }
}

std::uint64_t Arguments::hash_numbers(std::uint64_t hash) const {
  for (const Scalar value : numbers_) hash = mix(hash, bits_of(value));
  return hash;
}

}  // namespace tessera
