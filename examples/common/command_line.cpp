#include "command_line.h"

#include <CLI/CLI.hpp>
#include <tessera/run.h>

namespace ts = tessera;

CommandLine::CommandLine(const std::string& program, const std::string& purpose,
                         const std::string& example, std::vector<std::string> axes,
                         const std::string& mesh_help)
    : app_(std::make_unique<CLI::App>(purpose, program)),
      axes_(std::move(axes)),
      mesh_(std::to_string(ts::world_size())) {
  app_->footer("Example: " + example);
  app_->option_defaults()->take_last();
  text("--mesh", mesh_, "M", fmt::format("{} (default: {} over all ranks)", mesh_help, axes_[0]));
  text("--device", device_, "cpu|cuda", "Where to compute (default: GPUs if there are any)");
}

CommandLine::~CommandLine() = default;

void CommandLine::group(const std::string& heading) { app_->option_defaults()->group(heading); }

void CommandLine::flag(const std::string& name, bool& value, const std::string& help) {
  app_->add_flag(name, value, help);
}

void CommandLine::add(const std::string& name, const std::string& type, const std::string& help,
                      const std::function<void(const std::string&)>& read) {
  app_->add_option_function<std::string>(name, read, help)->type_name(type);
}

bool CommandLine::parse(int argc, char** argv) {
  try {
    app_->parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    ts::print_once(app_->help());
    return false;
  } catch (const CLI::ParseError& error) {
    ts::fail("{}; see {} --help", error.what(), app_->get_name());
  }
  return true;
}

bool CommandLine::has(const std::string& name) const { return app_->count(name) > 0; }

ts::Mesh CommandLine::mesh() const {
  std::vector<ts::Axis> axes = ts::parse_axes(mesh_);
  for (std::size_t i = 0; i < std::min(axes.size(), axes_.size()); ++i) {
    if (axes[i].name == std::to_string(i)) axes[i].name = axes_[i];
  }
  return {axes, device_ ? ts::parse_device(*device_) : ts::default_device()};
}
