// The program `tessera`, as people run it.
#include <set>

#include "tests/cli/shell.h"

namespace tessera::test {
namespace {

std::string output_of(const std::string& command) {
  const Outcome outcome = shell(command);
  CAPTURE(command, outcome.errors);
  REQUIRE(outcome.status == 0);
  return outcome.out;
}

Json json_of(const std::string& arguments) {
  return parse_json(output_of("tessera " + arguments + " --json"));
}

std::string placements_of(const Json& plan, int output = 0) {
  return to_string(plan.at("outputs").items()[output].at("placements"));
}

int count_of(std::string_view part, std::string_view text) {
  int count = 0;
  for (std::size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1))
    ++count;
  return count;
}

TEST_CASE("docs/ops.md is current: `tessera ops --markdown > docs/ops.md` renews it") {
  const bool is_current =
      File(SOURCE_FOLDER "/docs/ops.md", "rb").read_rest() == output_of("tessera ops --markdown");
  CHECK(is_current);
}

TEST_CASE("every public op has a case in tests/cases") {
  const Scratch scratch;
  std::set<std::string> covered;
  for (const JsonLine& line : read_json_lines(
           scratch.write("all", output_of("cat '" SOURCE_FOLDER "'/tests/cases/*.jsonl")))) {
    if (line.value.find("error") == nullptr) covered.insert(line.value.at("op").text());
  }
  const Json ops = json_of("ops");
  CHECK(ops.items().size() >= 135);
  for (const Json& op : ops.items()) {
    CAPTURE(op.at("name"));
    CHECK(covered.contains(op.at("name").text()));
  }
}

TEST_CASE("help, the version and an op's portrait") {
  CHECK_THAT(output_of("tessera --version"), Mentions("tessera 0."));
  CHECK_THAT(output_of("tessera"), Mentions("dry-run") && Mentions("Examples"));
  CHECK_THAT(output_of("tessera plan --help"), Mentions("--backward") && Mentions("Examples"));
  CHECK_THAT(output_of("tessera ops topk"), Mentions("int k") && Mentions("--arg k=VALUE"));
  CHECK_THAT(output_of("tessera ops layer_norm"), Mentions(",\n      float eps"));
}

TEST_CASE("a mistake is answered with its place and the nearest valid word") {
  const auto [arguments, answer] = GENERATE(table<std::string, std::string>({
      {"pln softmax", "did you mean 'plan'"},
      {"show 'f32[4]' --mehs 2", "did you mean '--mesh'"},
      {"show 'f32[4]'", "--mesh is required"},
      {"show 'bf61[4]' --mesh 2", "did you mean 'bf16'"},
      {"show 'f32[4]:S0,Q' --mesh 2x2", "f32[4]:S0,Q\n            ^"},
      {"show 'f32[4]' --mesh 2 --svg /", "cannot open '/'"},
      {"ops sofmax", "did you mean 'softmax'"},
      {"plan softmax 'f32[4]' --mesh 2", "needs a value for 'dim'"},
      {"plan softmax 'f32[4]' --mesh 2 --arg dims=0", "did you mean 'dim'"},
      {"plan softmax 'f32[4]' --mesh 2 --arg dim=0.5", "'dim' should be a whole number"},
      {"plan neg 'f32[4]' 'f32[4]' --mesh 2", "no tensor parameter left"},
      {"plan matmul 'f32[2,3]' 'f32[4,5]' --mesh 2", "[2,3]"},
      {"plan redistribute 'f32[4]' --mesh 2", "--to"},
      {"plan neg 'f32[4]' --mesh 2 --device gpu", "did you mean 'cuda'"},
      {"show 'float32[4]' --mesh 2", "did you mean 'f32'"},
      {"show 'f32[4]:Shard(0)' --mesh 2", "did you mean 'S'"},
      {"plan add 'f32[4]:R,R' 'f32[4]:S0' --mesh 2x2", "f32[4]:S0\n           ^"},
      {"plan redistribut 'f32[4]' --to S0 --mesh 2", "did you mean 'redistribute'"},
      {"dry-run --ranks 2 train_gpt", "did you mean '-- train_gpt'"},
      {"dry-run --ranks 2 -- true", "tessera::run"},
      {"dry-run --ranks 2 --rank 2 -- true", "has no rank 2"},
      {"dry-run --ranks 2 -- train_gpt --mesh tp=3", "needs 3 ranks"},
  }));
  const Outcome outcome = shell("tessera " + arguments);
  CHECK(outcome.status == 1);
  CHECK(outcome.out.empty());
  CHECK_THAT(outcome.errors, Mentions(answer));
}

TEST_CASE("in a job a mistake is reported once") {
  const Outcome outcome = shell("launch 2 tessera verify nowhere.jsonl --onyl x");
  CHECK(outcome.status != 0);
  CHECK(count_of("did you mean '--only'", outcome.errors) == 1);
}

TEST_CASE("show draws who holds what") {
  const std::string grid = output_of("tessera show 'f32[5,6]:S0,R,S1' --mesh a=2,b=2,c=2");
  CHECK_THAT(grid, Mentions("ranks 0,2") && Mentions("ranks 5,7") && Mentions("3×3") &&
                       Mentions("2×3") && !Mentions("\x1b"));
  CHECK_THAT(output_of("tessera show 'f32[]:P' --mesh 2 --color always"),
             Mentions("ranks 0+1") && Mentions("\x1b["));
  CHECK(count_of("empty", output_of("tessera show 'i8[2]:S0' --mesh 4")) == 2);
  CHECK(count_of("[1024]", output_of("tessera show 'f32[8192]:S0' --mesh 8")) == 8);
  const std::string huge = output_of("tessera show 'f32[99,99,99]:S0,S1,S2' --mesh 16x16x16");
  CHECK_THAT(huge, Mentions("rank 4095"));
  CHECK(count_of("\n", huge) < 50);
  CHECK(to_string(json_of("show 'f32[5]:S0[0:1:5]' --mesh 2").at("parts").items()[1]) ==
        R"({"rank":1,"coordinates":[1],"start":[1],"shape":[4],"bytes":16})");

  const Scratch scratch;
  output_of("tessera show 'f32[8,8]:S0' --to S1 --mesh 4 --svg " + scratch.path("a.svg"));
  CHECK_THAT(scratch.read("a.svg"), Mentions("<svg") && Mentions("2×8") && Mentions("8×2"));
  CHECK(count_of(">rank 3<", scratch.read("a.svg")) == 2);
}

TEST_CASE("plan tells what an op and its gradient will do") {
  const Json product = json_of("plan matmul 'f32[8,6]:S1' 'f32[6,4]:S0' --mesh 2");
  CHECK(placements_of(product) == R"(["P"])");
  CHECK(product.at("collectives").integer() == 0);

  // Gathering the weight beats moving less now and leaving a large sum pending.
  const Json gathered_weight =
      json_of("plan matmul 'f32[8192,4096]:S0' 'f32[4096,4096]:S0' --mesh 8");
  CHECK(placements_of(gathered_weight) == R"(["S0"])");

  // The other rank's half of 1,024 floats is gathered.
  const Json gathered = json_of("plan sort 'f32[1024]:S0' --mesh 2");
  CHECK(gathered.at("bytes_received").integer() == 2048);

  const std::string softmax = "plan softmax 'f32[64,40960]:S1' --mesh 4 --arg dim=-1 --backward";
  const Json plan = json_of(softmax);
  CHECK(plan.at("collectives").integer() == 1);
  CHECK(plan.at("bytes_received").integer() == 3 * 64 * 8);
  CHECK(plan.at("backward").at("collectives").integer() == 1);
  CHECK(placements_of(plan.at("backward")) == R"(["S1"])");
  CHECK_THAT(output_of("tessera " + softmax),
             Mentions("replicate") && Mentions("wins because") && Mentions("Backward pass"));

  CHECK(placements_of(json_of("plan mul 'f32[4]:P' 3.0 --mesh 2")) == R"(["P"])");
  CHECK(placements_of(json_of("plan mul 'f32[4]:P' --arg other=0 --mesh 2")) == R"(["R"])");
}

TEST_CASE("plan counts the bytes of the rank that receives most") {
  // Ranks 2 and 3 swap the summaries of 99 rows, and rank 0 has only one.
  CHECK(json_of("plan softmax 'f32[100,40960]:S0[0:1:100],S1' --mesh 2x2 --arg dim=1")
            .at("bytes_received")
            .integer() == 99 * 8);
  // Each rank lacks 90 elements of one tensor and 10 of the other.
  CHECK(
      json_of("plan cat 'f32[100]:S0[0:10:100]' 'f32[100]:S0[0:90:100]' 'f32[1000000]:R' --mesh 2")
          .at("bytes_received")
          .integer() == 100 * 4);
}

TEST_CASE("scans and factorizations merge in a tree on many ranks, as they are priced") {
  const auto [call, summary_bytes] = GENERATE(table<std::string, int>({
      {"svdvals 'f32[1048576,64]:S0' --mesh 512", 64 * 64 * 4},
      {"qr 'f32[1048576,64]:S0' --mesh 512", 64 * 64 * 4},
      {"cumsum 'f32[3,1048576]:S1@1,S1@0' --arg dim=1 --mesh 32x16", 3 * 4},
  }));
  const Json plan = json_of("plan " + call);
  const Json chosen = plan.at("ops").items()[0].at("candidates").items()[0];
  CHECK(plan.at("bytes_received").integer() == 3 * 7 * summary_bytes);
  CHECK(chosen.at("bytes_received").integer() == 3 * 7 * summary_bytes);
}

TEST_CASE("plan redistribute gives the figures of the whole mesh, by the topology in force") {
  const std::string call = "plan redistribute 'f32[64,64]:S0' --to S1 --mesh 4";
  const Json plan = json_of(call);
  CHECK(plan.at("bytes_received").integer() == 3 * 16 * 16 * 4);
  CHECK(plan.at("total_bytes").integer() == 4 * 3 * 16 * 16 * 4);
  CHECK(plan.at("lower_bound_bytes").integer() == plan.at("total_bytes").integer());
  CHECK(plan.at("peak_bytes").integer() >= 2 * 16 * 64 * 4);
  CHECK(json_of(call + " --to-mesh 2 --to-ranks 4-5").at("total_bytes").integer() == 64 * 64 * 4);

  // In a transposition each rank hears from one other, however many there are.
  CHECK(
      json_of("plan redistribute 'f32[64,64]:S0,S1' --to S1,S0 --mesh 64x64").at("seconds").real() <
      2 * 20e-6);

  const Scratch scratch;
  const std::string slow = scratch.write("slow.json", R"({"cpu":{"within_host_latency_us":1e6}})");
  CHECK(plan.at("seconds").real() < 1);
  CHECK(json_of(call + " --topology " + slow).at("seconds").real() >= 1);
  output_of("launch 2 tessera probe --output " + scratch.path("probed.json"));
  CHECK(json_of(call + " --topology " + scratch.path("probed.json")).at("seconds").real() > 0);
}

TEST_CASE("bench prints a line for each workload, with its time or its error") {
  const Scratch scratch;
  const std::string tensor = R"({"shape":[4,6],"dtype":"f32","placements":["S1"]})";
  const std::string workloads = scratch.write(
      "w.jsonl",
      fmt::format(
          R"({{"id":"typed","group":"g","op":"softmax","mesh":[2],"args":{{"input":{0},"dim":1}},"backward":true}})"
          "\n"
          R"({{"id":"wrong","group":"g","op":"softmax","mesh":[2],"args":{{"input":{0},"dim":5}}}})"
          "\n"
          R"({{"id":"left out","group":"x","op":"neg","mesh":[2],"args":{{"input":{0}}}}})"
          "\n"
          R"({{"id":"by name","group":"g","op":"cumsum","mesh":[2],"args":{{"input":{0},"dim":1}}}})",
          tensor));
  const std::vector<JsonLine> lines = read_json_lines(scratch.write(
      "results", output_of("launch 2 tessera bench --seconds 0 --only '^g$' " + workloads)));
  REQUIRE(lines.size() == 3);
  CHECK(lines[0].value.at("median_us").real() > 0);
  CHECK(lines[0].value.at("peer").text() == "tessera");
  CHECK_THAT(lines[1].value.at("error").text(), Mentions("softmax"));
  CHECK(lines[2].value.at("iterations").integer() >= 5);
}

TEST_CASE("a dry run of train_gpt predicts each rank's collectives, bytes and peak memory") {
  const auto [mesh, ranks] = GENERATE(table<std::string, int>({{"tp=3", 3}, {"dp=2,tp=2", 4}}));
  const Scratch scratch;
  const std::string program = "train_gpt --steps 2 --sample 2 --device cpu --mesh " + mesh;
  output_of(fmt::format("TESSERA_REPORT={} launch {} {}", scratch.path("{rank}"), ranks, program));
  for (int rank = 0; rank < ranks; ++rank) {
    CAPTURE(mesh, rank);
    const Json real = parse_json(scratch.read(std::to_string(rank)));
    const Json dry = parse_json(output_of(
        fmt::format("tessera dry-run --ranks {} --rank {} --json -- {}", ranks, rank, program)));
    CHECK(real.at("bytes_received").integer() > 0);
    for (const char* key : {"collectives", "bytes_sent", "bytes_received", "flops", "lines"}) {
      CHECK(to_string(dry.at(key)) == to_string(real.at(key)));
    }
    CHECK(std::abs(dry.at("peak_bytes").real() / real.at("peak_bytes").real() - 1) < 0.1);
  }
}

TEST_CASE("a trace or a report that cannot be written stops a program before it starts") {
  const Scratch scratch;
  const Outcome outcome =
      shell(fmt::format("{}={} launch 2 train_gpt --steps 1 --device cpu --mesh tp=2",
                        GENERATE("TESSERA_TRACE", "TESSERA_REPORT"), scratch.path("no/folder")));
  CHECK(outcome.status != 0);
  CHECK_THAT(outcome.errors, Mentions("cannot write the") && Mentions("no/folder"));
  CHECK(outcome.out.empty());
}

TEST_CASE("a dry run needs no memory for a model that would not fit") {
  CHECK_THAT(
      output_of("tessera dry-run --ranks 512 -- train_gpt --mesh dp=128,tp=4 --steps 1 --sample 0 "
                "--layers 48 --width 8192 --heads 64 --context 1024 --batch 512"),
      Mentions("GiB of tensors at the peak") && Mentions("layers.cpp:") &&
          Mentions("did not ask for"));
}

}  // namespace
}  // namespace tessera::test
