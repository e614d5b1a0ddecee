#pragma once

#include <tessera/run.h>

#include <chrono>
#include <fstream>
#include <string>

#include "options.h"

struct Step {
  std::int64_t number;
  float loss;
  // By training alone, without validation or saving.
  tessera::CommStats moved;
  std::optional<double> val_loss = {};
};

// What the user sees of a run: lines of progress, the log, and the bytes moved. It prints whole
// lines only, since mpirun shows each rank a terminal even when its own output is a pipe.
class Report {
 public:
  // Starts the clock and the log, which keeps its lines up to the step `resumed`. Throws if the log
  // cannot be written.
  Report(const Options& options, std::int64_t resumed);

  void step_done(const Step& step);
  void training_done() const;

 private:
  using Clock = std::chrono::steady_clock;

  const Options& options_;
  std::ofstream log_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point last_shown_at_ = started_;
  std::int64_t resumed_;
  std::int64_t last_shown_step_ = resumed_;
  tessera::CommStats moved_;
};

// `1,234,567`.
std::string with_commas(std::int64_t number);
