#include "collectives/log.h"

#include <spdlog/cfg/env.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include "src/layout/process.h"

namespace tessera {
namespace {

spdlog::logger& logger() {
  // Never destroyed, so that destructors may log.
  static const auto& instance = *new std::shared_ptr<spdlog::logger>([] {
    auto made = spdlog::stderr_color_mt("tessera");
    made->set_pattern("%H:%M:%S.%f %^%l%$ %v");
    made->set_level(spdlog::level::warn);
    spdlog::cfg::load_env_levels();
    return made;
  }());
  return *instance;
}

spdlog::level::level_enum level_of(LogLevel level) {
  return level == LogLevel::debug  ? spdlog::level::debug
         : level == LogLevel::info ? spdlog::level::info
                                   : spdlog::level::warn;
}

}  // namespace

bool is_logged(LogLevel level) { return logger().should_log(level_of(level)); }

void log_text(LogLevel level, std::string_view text) {
  const std::string line = fmt::format("[rank {}] {}", this_process.rank, text);
  logger().log(spdlog::source_loc(), level_of(level), spdlog::string_view_t(line));
}

}  // namespace tessera
