#include <fmt/ranges.h>
#include <tessera/run.h>

#include <deque>

#include "src/array/backend.h"
#include "src/cli/commands.h"
#include "src/cli/explain/text.h"
#include "src/cli/job.h"
#include "src/cli/verify/replay.h"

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
        mesh_(parse_axes(options.mesh.empty() ? std::to_string(world_size()) : options.mesh),
              {.device = options.device}) {
    backend(mesh_.device());
  }

  // Nothing, or the lines that say what went wrong.
  std::optional<std::string> try_case(CaseFile& file, const Json& json) {
    std::optional<Case> test;
    Dice dice(mix(hash_bytes(json.at("id").text()), options_.seed));
    std::vector<Layouts> all;
    const auto prepare = [&] {
      complete(test.emplace(file, json));
      all = layouts_for(*test, dice);
    };
    if (auto problem = attempt(prepare)) return problem;

    for (Layouts& layouts : all) {
      CandidateRounds rounds;
      const Trial trial{std::move(layouts), mesh_.device(), dice.next(),
                        options_.every_candidate ? &rounds : nullptr};
      do {
        ++runs_;
        if (const auto problem = attempt([&] { replay(*test, trial); })) {
          return *problem + describe(*test, trial);
        }
      } while (rounds.next());
    }
    return std::nullopt;
  }

  std::string command_for(const CaseFile& file, const std::string& id) const {
    std::string command = fmt::format("mpirun -n {} {} verify {} --mesh {} --only {}", world_size(),
                                      shell_word(options_.program), shell_word(file.path()), mesh_,
                                      shell_word(pattern_for(id)));
    if (options_.device) command += fmt::format(" --device {}", *options_.device);
    if (options_.every_candidate) command += " --every-candidate";
    if (options_.samples) command += fmt::format(" --samples {}", *options_.samples);
    if (options_.seed != 0) command += fmt::format(" --seed {}", options_.seed);
    return command;
  }

  std::string summary() const {
    return fmt::format("{} on mesh {} ({})", count_text(runs_, "run"), mesh_, mesh_.device());
  }

 private:
  // Plain tensors come first, so that a fault that has nothing to do with sharding shows as such.
  std::vector<Layouts> layouts_for(const Case& test, Dice& dice) const {
    const int samples = options_.samples.value_or(12 * mesh_.ndim());
    std::vector<Layouts> all = layouts_to_try(mesh_, test.inputs, samples, dice);
    all.insert(all.begin(), Layouts(test.inputs.size()));
    if (test.must_be_refused) return all;
    for (Layouts& layouts : layouts_that_pass(mesh_, test.call.arguments(), test.inputs)) {
      all.push_back(std::move(layouts));
    }
    return all;
  }

  static std::string describe(const Case& test, const Trial& trial) {
    std::string text;
    for (int operand = 0; operand < std::ssize(test.inputs); ++operand) {
      const Values& input = test.inputs[operand];
      text += fmt::format("\n  with {} = {}{}:{}", operand_name(test.call.arguments(), operand),
                          input.dtype, input.shape, trial.layouts[operand]);
    }
    if (trial.rounds == nullptr) return text;
    for (const std::string& line : trial.rounds->forced()) text += "\n  forcing " + line;
    return text;
  }

  const VerifyOptions& options_;
  const Mesh mesh_;
  std::int64_t runs_ = 0;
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
