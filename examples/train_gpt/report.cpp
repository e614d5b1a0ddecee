#include "report.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>

namespace ts = tessera;

namespace {

// A run shows this many lines of progress, and more if it would otherwise fall silent.
constexpr std::int64_t kLines = 20;
constexpr double kLongestSilence = 10;

double to_seconds(std::chrono::duration<double> span) { return span.count(); }

std::string as_time(double seconds) {
  const std::int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string as_size(std::int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} bytes", bytes);
  const int power = std::min(static_cast<int>(std::log2(bytes)) / 10, 4);
  return fmt::format("{:.1f} {}iB", std::ldexp(bytes, -10 * power), "KMGT"[power - 1]);
}

void require_written(const std::ofstream& log, const std::string& path) {
  if (!log) ts::fail("cannot write the log '{}': {}", path, std::strerror(errno));
}

}  // namespace

Report::Report(const Options& options) : options_(options) {
  if (!options.log || ts::rank() != 0) return;
  std::error_code absent;
  ts::require(!options.data || !std::filesystem::equivalent(*options.data, *options.log, absent),
              "--log would overwrite the data file '{}'", *options.log);
  log_.open(*options.log);
  require_written(log_, *options.log);
}

void Report::step_done(std::int64_t step, float loss) {
  const ts::CommStats moved = ts::comm_stats() - before_step_;
  before_step_ = ts::comm_stats();
  if (log_.is_open()) {
    log_ << fmt::format(R"({{"step":{},"loss":{:.9g},"collectives":{},"bytes_received":{}}})", step,
                        loss, moved.collectives, moved.bytes_received)
         << std::endl;
    require_written(log_, *options_.log);
  }

  const Clock::time_point now = Clock::now();
  const double silence = to_seconds(now - last_shown_at_);
  const bool is_due = step % ((options_.steps + kLines - 1) / kLines) == 0;
  if (!is_due && step != 1 && step != options_.steps && silence < kLongestSilence) return;
  const double step_seconds = silence / (step - last_shown_step_);
  const std::string steps = std::to_string(options_.steps);
  ts::println("step {:>{}}/{}   loss {:.4f}   {:>9} tokens/s   {} left", step, steps.size(), steps,
              loss,
              with_commas(std::llround(options_.batch * options_.model.context / step_seconds)),
              as_time((options_.steps - step) * step_seconds));
  last_shown_at_ = now;
  last_shown_step_ = step;
}

void Report::training_done() const {
  const ts::CommStats moved = ts::comm_stats() - before_training_;
  ts::println("\nTrained in {:.1f} s.", to_seconds(Clock::now() - started_));
  ts::println("Bytes moved by rank 0: {} received and {} sent, in {} collectives.",
              as_size(moved.bytes_received), as_size(moved.bytes_sent),
              with_commas(moved.collectives));
  ts::println("Each step: {} received, in {} collectives.",
              as_size(moved.bytes_received / options_.steps), moved.collectives / options_.steps);
}

std::string with_commas(std::int64_t number) {
  if (number < 1000) return std::to_string(number);
  return fmt::format("{},{:03}", with_commas(number / 1000), number % 1000);
}
