#pragma once

#include <tessera/io/checkpoint.h>

#include "data.h"

// What --checkpoint does. Without it, nothing is saved and a run starts at the beginning.
class Saver {
 public:
  Saver(const Options& options, const tessera::models::LanguageModel& model,
        tessera::nn::Optimizer& optimizer, Data& data);

  // Loads the newest checkpoint and returns its step, or 0 if there is none. Throws if it is of
  // another model or other data.
  std::int64_t resume();
  // Saves if it is time. Returns false if SIGTERM has come, once this step is saved.
  bool step_done(std::int64_t step);

 private:
  const Options& options_;
  std::string config_;
  std::string data_;
  tessera::State state_;
  std::optional<tessera::Checkpoints> checkpoints_;
};
