#include "options.h"

#include <CLI/CLI.hpp>
#include <tessera/run.h>

#include <charconv>

namespace ts = tessera;

namespace {

// CLI11's own conversions would read 010 as 8, let NaN through and wrap what overflows.
template <class T>
void add_number(CLI::App& app, const std::string& name, T& value, std::type_identity_t<T> least,
                std::type_identity_t<T> most, const std::string& help) {
  const auto read = [=, &value](const std::string& text) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    ts::require(
        error == std::errc() && end == text.data() + text.size() && least <= value && value <= most,
        "{} needs a {} from {} to {}, but got '{}'", name,
        std::is_integral_v<T> ? "whole number" : "number", least, most, text);
  };
  app.add_option_function<std::string>(name, read, fmt::format("{} (default: {})", help, value))
      ->type_name(std::is_integral_v<T> ? "N" : "X");
}

// Unnamed axes, as in `2` or `2x4`, are dp and then tp.
std::vector<ts::Axis> parse_mesh(const std::string& text) {
  std::vector<ts::Axis> axes = ts::parse_axes(text);
  for (ts::Axis& axis : axes) {
    if (axis.name == "0") axis.name = "dp";
    if (axis.name == "1") axis.name = "tp";
  }
  return axes;
}

}  // namespace

std::optional<Options> parse_options(int argc, char** argv) {
  constexpr std::int64_t kMillion = 1'000'000;
  Options options;
  std::string mesh = std::to_string(ts::world_size());
  std::optional<std::string> device;

  CLI::App app("Trains a byte-level GPT-2 on a text, sharded over the ranks of the job.",
               "train_gpt");
  app.footer("Example: mpirun -n 4 train_gpt --mesh dp=2,tp=2 --data book.txt");
  app.option_defaults()->take_last();
  const auto add_text = [&](const char* name, auto& value, const char* type, const char* help) {
    const auto store = [&value](const std::string& text) { value = text; };
    app.add_option_function<std::string>(name, store, help)->type_name(type);
  };
  add_text(
      "--mesh", mesh, "M",
      "dp=2, tp=2 or dp=2,tp=2: dp splits the batch, tp the model (default: dp over all ranks)");
  add_text("--device", device, "cpu|cuda", "Where to compute (default: GPUs if there are any)");
  add_text("--data", options.data, "FILE", "The text to learn (default: a built-in story)");
  add_text("--log", options.log, "FILE", "Gets a line of JSON as each step ends");
  add_number(app, "--steps", options.steps, 1, kMillion * kMillion, "Steps to train");
  add_number(app, "--seed", options.seed, 0, UINT64_MAX, "Decides weights, batches and sample");
  add_number(app, "--batch", options.batch, 1, kMillion, "Sequences in a step, over all ranks");
  add_number(app, "--lr", options.lr, 0, 10, "Learning rate, after a short warm-up");
  add_number(app, "--layers", options.model.layers, 1, 1000, "Transformer blocks");
  add_number(app, "--heads", options.model.heads, 1, 65536,
             "Attention heads; they divide the width");
  add_number(app, "--width", options.model.width, 1, 65536, "Features of each token");
  add_number(app, "--context", options.model.context, 1, kMillion, "Bytes in a sequence");
  add_number(app, "--sample", options.sample, 0, kMillion, "Bytes to generate at the end");
  app.add_flag("--compile", options.compile, "Record the model's ops and fuse them");

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    ts::print_once(app.help());
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    ts::fail("{}; see train_gpt --help", error.what());
  }
  options.axes = parse_mesh(mesh);
  options.device = device ? ts::parse_device(*device) : ts::default_device();
  return options;
}
