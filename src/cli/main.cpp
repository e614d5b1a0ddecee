// The command line of `tessera`.
#include <CLI/CLI.hpp>
#include <tessera/error.h>
#include <tessera/mesh.h>
#include <tessera/run.h>
#include <unistd.h>

#include <cstdio>
#include <regex>

#include "src/cli/commands.h"
#include "src/layout/spelling.h"
#include "strategies/topology.h"

namespace tessera::cli {
namespace {

constexpr int kFailed = 1;

constexpr const char* kOverview = R"(Notation:
  mesh       4   2x4   dp=2,tp=4
  tensor     f32[512,50304]:S0,S1   with one placement for each mesh axis:
             R replicated, S<dim> sharded, P a pending sum, P(max), N(2) a pending norm

Examples:
  tessera show 'f32[512,768]:S0,S1' --mesh dp=2,tp=4
  tessera plan softmax 'f32[512,50304]:S1' --mesh 4 --arg dim=-1
  tessera dry-run --ranks 64 -- train_gpt --mesh dp=16,tp=4 --steps 1
  mpirun -n 4 tessera verify tests/cases/*.jsonl --mesh 2x2

`tessera COMMAND --help` tells more.)";

constexpr const char* kOpsExamples = R"(Examples:
  tessera ops
  tessera ops layer_norm)";

constexpr const char* kShowExamples = R"(Examples:
  tessera show 'f32[512,768]:S0,S1' --mesh dp=2,tp=4
  tessera show 'bf16[10,6]:S0[0:7:7:10]' --mesh 3                    # cuts of your own
  tessera show 'f32[512,768]:S0,R' --to R,S1 --mesh 2x2 --svg a.svg  # before and after)";

constexpr const char* kPlanExamples = R"(Examples:
  tessera plan softmax 'f32[512,50304]:S1' --mesh 4 --arg dim=-1 --backward
  tessera plan matmul 'bf16[8192,4096]:S0,R' 'bf16[4096,4096]:S0,S1' --mesh dp=8,tp=4
  tessera plan sum 'f32[64,64]:S0' --mesh 2 --arg 'dim=[0]' --arg keepdim=true --json
  tessera plan redistribute 'f32[4096,4096]:S0,S1' --to S1,S0 --mesh 2x4
  tessera plan redistribute 'f32[4096]:S0' --mesh 4 --to R --to-mesh 2 --to-ranks 4-5)";

constexpr const char* kDryRunExamples = R"(Examples:
  tessera dry-run --ranks 512 -- train_gpt --mesh dp=128,tp=4 --batch 512 --steps 1
  tessera dry-run --ranks 8 --rank 7 --json -- ./my_program)";

constexpr const char* kAdviseExamples = R"(Examples:
  tessera advise llama/config.json --ranks 1024 --memory 80GB --device cuda --bf16
  tessera advise gpt2 --ranks 8 --batch 64 --context 512 --topology cluster.json --json)";

constexpr const char* kInspectExamples = R"(Examples:
  tessera inspect runs/first                 # its newest checkpoint
  tessera inspect runs/first/step-00000100 --json
  tessera inspect gpt2/model.safetensors)";

constexpr const char* kVerifyExamples = R"(Examples:
  mpirun -n 4 tessera verify tests/cases/*.jsonl --mesh 2x2
  mpirun -n 2 tessera verify tests/cases/*.jsonl --only '^softmax/' --every-candidate)";

constexpr const char* kBenchExamples = R"(Examples:
  mpirun -n 2 tessera bench workloads.jsonl --only 'softmax|redistribute'
  tessera bench workloads.jsonl --device cuda --mesh 1)";

constexpr const char* kProbeExamples = R"(Example:
  mpirun -n 16 tessera probe --output cluster.json
  tessera plan matmul ... --topology cluster.json   # or set TESSERA_TOPOLOGY for any program)";

constexpr const char* kGenerateExamples = R"(Example:
  tessera generate ops.txt --output build/generated --kernels kernels

It prints the sources to compile. In CMake, tessera_generate_ops runs it.)";

Filter filter_for(const std::string& pattern) {
  try {
    return {pattern, [regex = std::regex(pattern)](const std::string& name) {
              return std::regex_search(name, regex);
            }};
  } catch (const std::regex_error& error) {
    fail("--only '{}' is not a regular expression: {}", pattern, error.what());
  }
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "tessera " TESSERA_VERSION);
    app_.require_subcommand(0, 1)->allow_extras()->group("Commands");
    app_.footer(kOverview);
    add_load(&app_);
    add_ops();
    add_show();
    add_plan();
    add_dry_run();
    add_advise();
    add_inspect();
    add_job_commands();
    add_generate();
  }

  int main(int argc, char** argv) {
    verify_.program = argv[0];
    // All that follows `--` belongs to the program of a dry run.
    char** end = std::find(argv, argv + argc, std::string_view("--"));
    if (end != argv + argc) after_dashes_.assign(end + 1, argv + argc);
    std::string mistake;
    try {
      app_.parse(static_cast<int>(end - argv), argv);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      mistake = error.what();
    }

    int status = 0;
    const auto body = [&] {
      check_words(mistake);
      status = execute();
    };
    // In a job a mistake is reported once, and not by every rank.
    if (command() == "verify" || command() == "bench" || command() == "probe") {
      return run(argc, argv, body) != 0 ? kFailed : status;
    }
    try {
      body();
    } catch (const std::exception& error) {
      fmt::print(stderr, "tessera: {}\n", error.what());
      return kFailed;
    }
    return status;
  }

 private:
  CLI::App* add_command(const char* name, const char* purpose, const char* examples) {
    return app_.add_subcommand(name, purpose)->footer(examples);
  }

  void add_format(CLI::App* command) {
    command->add_flag("--json", json_, "Print JSON");
    command->add_option("--color", colour_, "auto, always or never")->type_name("WHEN");
  }

  void add_load(CLI::App* command) {
    const auto note = [this](const std::vector<std::string>& paths) {
      verify_.plugins.insert(verify_.plugins.end(), paths.begin(), paths.end());
    };
    command
        ->add_option_function<std::vector<std::string>>("--load", note,
                                                        "Add a plugin's ops; may be repeated")
        ->type_name("PLUGIN.so")
        ->allow_extra_args(false);
  }

  void add_device(CLI::App* command) {
    command->add_option("--device", device_, "cpu or cuda")->type_name("DEVICE");
  }

  void add_machine(CLI::App* command) {
    add_device(command);
    command->add_option("--topology", topology_, "Price plans for the links that `probe` measured")
        ->type_name("FILE");
  }

  CLI::Option* add_mesh(CLI::App* command, const char* meaning) {
    return command->add_option("--mesh", mesh_, meaning)->type_name("MESH");
  }

  static void add_ranks(CLI::App* command, int& ranks) {
    command->add_option("--ranks", ranks, "The size of the imagined job")
        ->check(CLI::Range(1, kMaxRanks).description(""))
        ->required();
  }

  void add_destination(CLI::App* command) {
    add_mesh(command, "4, 2x4 or dp=2,tp=4, of any size")->required();
    CLI::Option* to = command->add_option("--to", tensor_.to, "Where a redistribution goes");
    to->type_name("PLACEMENTS");
    command->add_option("--to-mesh", tensor_.to_mesh, "Its mesh, if that is another")
        ->type_name("MESH")
        ->needs(to);
    command->add_option("--to-ranks", tensor_.to_ranks, "That mesh's ranks, such as 4-7 or 3,1")
        ->type_name("RANKS")
        ->needs(to);
    command->add_option("--svg", tensor_.svg, "Write the picture to this file")->type_name("FILE");
  }

  void add_ops() {
    CLI::App* ops = add_command("ops", "List the ops, or describe one", kOpsExamples);
    CLI::Option* op = ops->add_option("OP", plan_.op, "The op to describe")->type_name("");
    add_load(ops);
    add_format(ops);
    ops->add_flag("--markdown", markdown_, "Print the page docs/ops.md")->excludes(op, "--json");
  }

  void add_show() {
    CLI::App* show = add_command("show", "Draw which rank holds what", kShowExamples);
    show->add_option("TENSOR", tensor_.tensor, "Such as f32[512,768]:S0,S1")
        ->type_name("")
        ->required();
    add_destination(show);
    add_machine(show);
    add_format(show);
  }

  void add_plan() {
    CLI::App* plan =
        add_command("plan", "Explain how an op or a redistribution would run", kPlanExamples);
    plan->add_option("OP", plan_.op, "An op, or `redistribute`")->type_name("")->required();
    plan->add_option("TENSOR", plan_.operands, "Its tensors in order, or numbers or null for them")
        ->type_name("");
    plan->add_option("--arg", plan_.args, "Another argument, with its value in JSON")
        ->type_name("NAME=VALUE")
        ->allow_extra_args(false);
    plan->add_flag("--backward", plan_.backward, "Add the plan of the gradient");
    plan->add_flag("--all", plan_.all_candidates, "List all candidates, not only the best");
    add_load(plan);
    add_destination(plan);
    add_machine(plan);
    add_format(plan);
  }

  void add_dry_run() {
    CLI::App* dry = add_command(
        "dry-run", "Run the program after `--` on shapes alone, as one rank", kDryRunExamples);
    add_ranks(dry, dry_run_.ranks);
    dry->add_option("--rank", dry_run_.rank, "The rank to play; 0 by default");
    dry->add_flag("--all", dry_run_.all_lines, "List all lines, not only the costliest");
    add_machine(dry);
    add_format(dry);
  }

  void add_advise() {
    CLI::App* advise = add_command("advise", "Rank the ways to split a transformer's training step",
                                   kAdviseExamples);
    advise->add_option("CONFIG", advise_.config, "The config.json of a GPT-2 or a Llama")
        ->type_name("")
        ->required();
    add_ranks(advise, advise_.ranks);
    advise
        ->add_option("--memory", advise_.memory, "Of each rank, such as 80GB; no limit by default")
        ->type_name("SIZE");
    const CLI::Validator size = CLI::Range(1, 1 << 24).description("");
    advise
        ->add_option("--batch", advise_.batch, "Sequences in a step; one for each rank by default")
        ->check(size);
    advise
        ->add_option("--context", advise_.length,
                     "Their tokens; the model's, up to 4096, by default")
        ->check(size);
    advise->add_flag("--bf16", advise_.bf16, "Compute products in bf16");
    advise->add_flag("--all", advise_.all_splits, "List all splits, not only the best");
    add_machine(advise);
    add_format(advise);
  }

  void add_inspect() {
    CLI::App* inspect = add_command("inspect", "List and check a checkpoint or a file of tensors",
                                    kInspectExamples);
    inspect
        ->add_option("PATH", inspect_.path, "A checkpoint, a folder of them, safetensors or .npy")
        ->type_name("")
        ->required();
    inspect->add_flag("--no-check", inspect_.skips_data,
                      "List a checkpoint without reading its data");
    add_format(inspect);
  }

  void add_job_commands() {
    CLI::App* verify = add_command("verify", "Under mpirun: check op cases under many placements",
                                   kVerifyExamples);
    verify->add_option("CASES", verify_.files, "Files with one case in JSON on each line")
        ->type_name("")
        ->required();
    add_mesh(verify, "4, 2x4 or dp=2,tp=4; by default one axis of all ranks");
    verify->add_option("--only", only_, "Only cases whose id matches")->type_name("REGEX");
    add_load(verify);
    add_device(verify);
    verify->add_flag("--every-candidate", verify_.every_candidate,
                     "Force each way to run each op, not only the cheapest");
    verify->add_flag("--compile", verify_.compiled, "Run each op in a compiled function");
    verify->add_option("--samples", verify_.samples, "Random combinations of layouts for each case")
        ->check(CLI::Range(0, 10000).description(""));
    verify->add_option("--seed", verify_.seed, "Of those combinations, and of lopsided cuts");

    CLI::App* bench = add_command("bench", "Under mpirun: time workloads", kBenchExamples);
    bench->add_option("WORKLOADS", bench_.file, "A file with one workload in JSON on each line")
        ->type_name("")
        ->required();
    add_mesh(bench, "In place of each workload's own");
    bench->add_option("--only", only_, "Only workloads whose id or group matches")
        ->type_name("REGEX");
    add_load(bench);
    add_device(bench);
    bench->add_option("--seconds", bench_.seconds, "The least time to sample each; 0.5 by default")
        ->check(CLI::Range(0.0, 3600.0).description(""));
    bench->add_option("--threads", bench_.threads, "Of each rank, 1 by default; 0 for its share")
        ->check(CLI::Range(0, 1024).description(""));

    CLI::App* probe =
        add_command("probe", "Under mpirun: measure the links, for the cost model", kProbeExamples);
    probe->add_option("-o,--output", probe_.file, "The file to write; topology.json by default")
        ->type_name("FILE");
    add_device(probe);
    probe->add_flag("--json", probe_.prints_json, "Print what the file holds");
  }

  void add_generate() {
    CLI::App* generate =
        add_command("generate", "Write the C++ for a manifest of custom ops", kGenerateExamples);
    generate->add_option("MANIFEST", generate_.manifest, "A file with a schema on each line")
        ->type_name("")
        ->required();
    generate->add_option("--output", generate_.output, "For the typed calls and the registrations")
        ->type_name("FOLDER")
        ->required();
    generate->add_option("--kernels", generate_.kernels, "For a file to fill in for each new op")
        ->type_name("FOLDER")
        ->required();
    generate->add_flag("--plugin", generate_.is_plugin, "Add the entry point for --load");
  }

  std::string command() const {
    return app_.get_subcommands().empty() ? "" : app_.get_subcommands()[0]->get_name();
  }

  // An unknown word comes first, since it often explains why another seems to be missing.
  void check_words(const std::string& mistake) const {
    const CLI::App& context =
        app_.remaining().empty() && !command().empty() ? *app_.get_subcommand(command()) : app_;
    const std::string help =
        fmt::format("tessera {}{}--help", command(), command().empty() ? "" : " ");
    for (const std::string& word : context.remaining()) {
      std::vector<std::string> valid;
      if (word.starts_with('-')) {
        for (const CLI::Option* option : context.get_options()) {
          if (option->nonpositional()) valid.push_back(option->get_name());
        }
        fail("unknown option '{}'; {}", word, suggest(word.substr(0, word.find('=')), valid));
      }
      require(context.get_name() != "dry-run", "unexpected '{0}'; did you mean '-- {0}'?", word);
      require(&context == &app_, "unexpected '{}'; see `{}`", word, help);
      for (const CLI::App* each : app_.get_subcommands({})) valid.push_back(each->get_name());
      fail("unknown command '{}'; {}", word, suggest(word, valid));
    }
    require(mistake.empty(), "{}; see `{}`", mistake, help);
    require(after_dashes_.empty() || command() == "dry-run", "only dry-run takes words after `--`");
  }

  Format format() const {
    const std::vector<std::string> whens = {"auto", "always", "never"};
    require(std::count(whens.begin(), whens.end(), colour_) == 1, "bad --color '{}'; {}", colour_,
            suggest(colour_, whens));
    if (json_ || markdown_) return json_ ? Format::json : Format::markdown;
    const bool is_welcome = isatty(STDOUT_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr;
    return colour_ == "always" || (colour_ == "auto" && is_welcome) ? Format::colour
                                                                    : Format::plain;
  }

  int execute() {
    for (const std::string& plugin : verify_.plugins) load_plugin(plugin);
    std::optional<Device> device;
    if (!device_.empty()) device = parse_device(device_);
    verify_.device = bench_.device = probe_.device = device;
    tensor_.device = plan_.device = dry_run_.device = advise_.device = device.value_or(Device::cpu);
    verify_.mesh = bench_.mesh = tensor_.mesh = plan_.mesh = mesh_;
    verify_.only = bench_.only = filter_for(only_);

    if (command() == "verify") return verify(verify_).failures.empty() ? 0 : kFailed;
    if (command() == "bench") {
      bench(bench_);
    } else if (command() == "probe") {
      probe(probe_);
    } else if (command() == "inspect") {
      const Inspection found = inspect(inspect_, format());
      print_once(found.text);
      require(found.damage.empty(), "{}", found.damage);
    } else if (command() == "generate") {
      fmt::print("{}", generate(generate_));
    } else {
      fmt::print("{}", explain());
    }
    return 0;
  }

  std::string explain() {
    // A dry run's program inherits the variable.
    if (!topology_.empty()) setenv("TESSERA_TOPOLOGY", topology_.c_str(), 1);
    load_topology_from_environment();
    if (command() == "ops") return describe_ops(plan_.op, format());
    if (command() == "show") return show(tensor_, format());
    if (command() == "advise") return advise(advise_, format());
    if (command() == "dry-run") {
      dry_run_.command = after_dashes_;
      return dry_run(dry_run_, format());
    }
    if (command() != "plan") return app_.help();
    if (plan_.op != "redistribute") {
      require(tensor_.to.empty() && tensor_.svg.empty(),
              "--to and --svg are not for `plan {}`; did you mean 'redistribute'?", plan_.op);
      return plan_op(plan_, format());
    }
    require(plan_.operands.size() == 1 && plan_.args.empty() && !plan_.backward,
            "plan redistribute takes one tensor, and neither --arg nor --backward");
    tensor_.tensor = plan_.operands[0];
    return plan_redistribution(tensor_, format());
  }

  CLI::App app_{"Tessera runs one tensor across many ranks. These commands explain and check it.",
                "tessera"};
  std::string mesh_, device_, topology_, only_;
  std::string colour_ = "auto";
  bool json_ = false;
  bool markdown_ = false;
  std::vector<std::string> after_dashes_;
  TensorOptions tensor_;
  PlanOptions plan_;
  DryRunOptions dry_run_;
  AdviseOptions advise_;
  InspectOptions inspect_;
  VerifyOptions verify_;
  BenchOptions bench_;
  ProbeOptions probe_;
  GenerateOptions generate_;
};

}  // namespace
}  // namespace tessera::cli

int main(int argc, char** argv) { return tessera::cli::CommandLine().main(argc, argv); }
