#pragma once

#include <tessera/error.h>

#include <initializer_list>

#include "src/io/file.h"

// Hugging Face's JSON files, where a setting that is null is as good as absent.
namespace tessera {

inline Json read_json_file(const std::string& path) {
  const std::string text = read_text_file(path);
  return at_place(path, [&] { return parse_json(text); });
}

inline const Json* find_setting(const Json& object, std::string_view key) {
  const Json* value = object.find(key);
  return value != nullptr && !value->is_null() ? value : nullptr;
}

inline bool flag_or(const Json& object, std::string_view key, bool absent) {
  const Json* value = find_setting(object, key);
  return value != nullptr ? value->flag() : absent;
}

// Throws if the setting is there with another value than these, which are written as JSON.
inline void require_setting(const Json& object, std::string_view key,
                            std::initializer_list<std::string_view> supported) {
  const Json* value = find_setting(object, key);
  if (value == nullptr) return;
  const std::string found = to_string(*value);
  std::string listed;
  for (const std::string_view candidate : supported) {
    if (candidate == found) return;
    listed += fmt::format("{}{}", listed.empty() ? "" : " or ", candidate);
  }
  fail("'{}' is {:.80}, but Tessera implements only {}", key, found, listed);
}

}  // namespace tessera
