#pragma once

#include <fmt/core.h>

#include <string>

namespace tessera::detail {

struct TextFormatter {
  static constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }

  template <class T>
  auto format(const T& value, fmt::format_context& context) const {
    return fmt::format_to(context.out(), "{}", to_string(value));
  }
};

}  // namespace tessera::detail

/// Lets fmt print `Type` as `{}`, through its `to_string`. Use it in the global namespace.
#define TESSERA_PRINTS_AS_TEXT(Type) \
  template <>                        \
  struct fmt::formatter<Type> : tessera::detail::TextFormatter {}
