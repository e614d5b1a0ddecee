#pragma once

#include <fmt/core.h>

#include <string_view>

// Lines on standard error that carry the rank. `SPDLOG_LEVEL` chooses which; by default, warnings.
namespace tessera {

enum class LogLevel { debug, info, warning };

bool is_logged(LogLevel level);
void log_text(LogLevel level, std::string_view text);

template <class... Args>
void log_at(LogLevel level, fmt::format_string<const Args&...> format, const Args&... args) {
  if (is_logged(level)) log_text(level, fmt::vformat(format, fmt::make_format_args(args...)));
}

}  // namespace tessera
