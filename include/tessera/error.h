#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>

namespace tessera {

/// Every failure that Tessera reports. The message names the cause.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message) : std::runtime_error(message) {}
};

namespace detail {
[[noreturn]] void throw_formatted(fmt::string_view format, fmt::format_args args);
}  // namespace detail

/// Throws an `Error` with a formatted message.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, const Args&... args) {
  detail::throw_formatted(format, fmt::make_format_args(args...));
}

/// Throws an `Error` with a formatted message unless `condition` holds.
template <class... Args>
void require(bool condition, fmt::format_string<Args...> format, const Args&... args) {
  if (!condition) [[unlikely]] {
    detail::throw_formatted(format, fmt::make_format_args(args...));
  }
}

}  // namespace tessera
