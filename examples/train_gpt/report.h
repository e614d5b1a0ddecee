#pragma once

#include <tessera/run.h>

#include <chrono>
#include <fstream>
#include <string>

#include "options.h"

// What the user sees of a run: lines of progress, the log, and the bytes moved. It prints whole
// lines only, since mpirun shows each rank a terminal even when its own output is a pipe.
class Report {
 public:
  // Starts the clock and the log. Throws if the log cannot be written.
  explicit Report(const Options& options);

  void step_done(std::int64_t step, float loss);
  void training_done() const;

 private:
  using Clock = std::chrono::steady_clock;

  const Options& options_;
  std::ofstream log_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point last_shown_at_ = started_;
  std::int64_t last_shown_step_ = 0;
  tessera::CommStats before_training_ = tessera::comm_stats();
  tessera::CommStats before_step_ = before_training_;
};

// `1,234,567`.
std::string with_commas(std::int64_t number);
