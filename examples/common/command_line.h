#pragma once

#include <tessera/error.h>
#include <tessera/mesh.h>

#include <charconv>
#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace CLI {
class App;
}

// Reads a number, all of `text`. CLI11's own conversions would read 010 as 8, let NaN through and
// wrap what overflows.
template <class T>
T parse_number(std::string_view option, std::string_view text, T least, T most) {
  T value = {};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  tessera::require(
      error == std::errc() && end == text.data() + text.size() && least <= value && value <= most,
      "{} needs a {} from {} to {}, but got '{}'", option,
      std::is_integral_v<T> ? "whole number" : "number", least, most, text);
  return value;
}

// The options of an example, which always include --mesh and --device.
class CommandLine {
 public:
  // `axes` name those of a mesh that is written `2` or `2x4`. By default the first has all ranks.
  CommandLine(const std::string& program, const std::string& purpose, const std::string& example,
              std::vector<std::string> axes, const std::string& mesh_help);
  ~CommandLine();

  // The heading of the options that follow.
  void group(const std::string& heading);
  void flag(const std::string& name, bool& value, const std::string& help);
  void add(const std::string& name, const std::string& type, const std::string& help,
           const std::function<void(const std::string&)>& read);
  template <class Text>
  void text(const std::string& name, Text& value, const char* type, const std::string& help) {
    add(name, type, help, [&value](const std::string& text) { value = text; });
  }
  template <class T>
  void number(const std::string& name, T& value, std::type_identity_t<T> least,
              std::type_identity_t<T> most, const std::string& help) {
    add(name, std::is_integral_v<T> ? "N" : "X", fmt::format("{} (default: {})", help, value),
        [=, &value](const std::string& text) { value = parse_number(name, text, least, most); });
  }

  // Throws on a mistake. After printing the help it returns false.
  bool parse(int argc, char** argv);
  bool has(const std::string& name) const;
  tessera::Mesh mesh() const;

 private:
  std::unique_ptr<CLI::App> app_;
  std::vector<std::string> axes_;
  std::string mesh_;
  std::optional<std::string> device_;
};
