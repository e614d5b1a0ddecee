#pragma once

#include <fmt/core.h>

#include <string>

/// Lets fmt print `Type` through its `to_string`. Use it in the global namespace.
#define TESSERA_PRINTS_AS_TEXT(Type)                                  \
  template <>                                                         \
  struct fmt::formatter<Type> : fmt::formatter<fmt::string_view> {    \
    template <class Context>                                          \
    auto format(const Type& value, Context& context) const {          \
      const std::string text = to_string(value);                      \
      return fmt::formatter<fmt::string_view>::format(text, context); \
    }                                                                 \
  }
