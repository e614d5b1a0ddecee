#pragma once

#include <tessera/models/language_model.h>

#include <optional>
#include <string>
#include <vector>

struct Options {
  std::vector<tessera::Axis> axes;
  tessera::Device device = tessera::Device::cpu;
  std::optional<std::string> data;
  std::optional<std::string> log;
  tessera::models::Config model = {
      .vocab = 256, .context = 64, .layers = 2, .heads = 4, .width = 128};
  std::int64_t batch = 16;
  std::int64_t steps = 800;
  double lr = 3e-3;
  std::uint64_t seed = 0;
  std::int64_t sample = 300;
  bool compile = false;
};

// Throws on a mistake. After printing the help it returns nothing.
std::optional<Options> parse_options(int argc, char** argv);
