#include <fmt/ranges.h>
#include <tessera/run.h>

#include <deque>

#include "src/cli/commands.h"
#include "src/cli/explain/text.h"
#include "src/cli/verify/case_file.h"
#include "src/verify/checker.h"

namespace tessera::cli {
namespace {

std::string shell_word(const std::string& word) {
  constexpr std::string_view kSpecial = " \t\n\"'\\$`!*?[](){}<>|&;#~^";
  if (word.find_first_of(kSpecial) == std::string::npos) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

std::string pattern_for(const std::string& id) {
  constexpr std::string_view kSpecial = "\\^$.|?*+()[]{}";
  std::string pattern = "^";
  for (const char c : id) {
    if (kSpecial.find(c) != std::string_view::npos) pattern += '\\';
    pattern += c;
  }
  return pattern + '$';
}

class Verifier {
 public:
  explicit Verifier(const VerifyOptions& options)
      : options_(options),
        checker_(
            Mesh(parse_axes(options.mesh.empty() ? std::to_string(world_size()) : options.mesh),
                 {.device = options.device}),
            {options.every_candidate, options.samples, options.compiled}) {}

  // Nothing, or the lines that say what went wrong.
  std::optional<std::string> try_case(CaseFile& file, const Json& json) {
    return checker_.problem_with([&] { return file.read(json); },
                                 mix(hash_bytes(json.at("id").text()), options_.seed));
  }

  std::string command_for(const CaseFile& file, const std::string& id) const {
    std::string command = fmt::format("mpirun -n {} {} verify {} --mesh {} --only {}", world_size(),
                                      shell_word(options_.program), shell_word(file.path()),
                                      checker_.mesh(), shell_word(pattern_for(id)));
    for (const std::string& plugin : options_.plugins) command += " --load " + shell_word(plugin);
    if (options_.device) command += fmt::format(" --device {}", *options_.device);
    if (options_.every_candidate) command += " --every-candidate";
    if (options_.compiled) command += " --compile";
    if (options_.samples) command += fmt::format(" --samples {}", *options_.samples);
    if (options_.seed != 0) command += fmt::format(" --seed {}", options_.seed);
    return command;
  }

  std::string summary() const {
    return fmt::format("{} on mesh {} ({})", count_text(checker_.runs(), "run"), checker_.mesh(),
                       checker_.mesh().device());
  }

 private:
  const VerifyOptions& options_;
  verify::Checker checker_;
};

}  // namespace

VerifyResult verify(const VerifyOptions& options) {
  Verifier verifier(options);
  std::deque<CaseFile> files(options.files.begin(), options.files.end());
  VerifyResult result;
  for (CaseFile& file : files) {
    for (const JsonLine& line : file.lines()) {
      const std::string& id = line.value.at("id").text();
      if (!options.only.matches(id)) continue;
      const std::optional<std::string> problem = verifier.try_case(file, line.value);
      if (!problem) {
        ++result.passed;
        continue;
      }
      result.failures.push_back(fmt::format("FAILED {} ({})\n  {}\n  repeat: {}", id, line.place,
                                            *problem, verifier.command_for(file, id)));
      println("{}", result.failures.back());
    }
  }
  require(result.passed > 0 || !result.failures.empty(), "no case has an id that matches '{}'",
          options.only.pattern);
  println("{}\n{} passed, {} failed", verifier.summary(), result.passed, result.failures.size());
  return result;
}

}  // namespace tessera::cli
