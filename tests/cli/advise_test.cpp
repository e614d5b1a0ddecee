#include "tests/cli/shell.h"

namespace tessera::test {
namespace {

constexpr const char* kSmallGpt2 =
    R"({"model_type":"gpt2","vocab_size":256,"n_positions":64,"n_layer":4,"n_head":4,"n_embd":64})";

std::vector<Json> splits_of(const std::string& config, const std::string& options) {
  const Scratch scratch;
  const Outcome outcome = shell(
      fmt::format("tessera advise '{}' {} --json", scratch.write("config.json", config), options));
  CAPTURE(outcome.errors);
  REQUIRE(outcome.status == 0);
  return parse_json(outcome.out).at("splits").items();
}

const Json& on_mesh(const std::vector<Json>& splits, std::string_view mesh) {
  const auto found = std::find_if(splits.begin(), splits.end(), [&](const Json& split) {
    return split.at("mesh").text() == mesh;
  });
  REQUIRE(found != splits.end());
  return *found;
}

TEST_CASE("advise tries every split, and ranks those that fit by their time") {
  const std::vector<Json> all = splits_of(kSmallGpt2, "--ranks 4 --batch 8");
  CHECK(all.size() == 6);
  const std::int64_t limit = on_mesh(all, "fsdp=4").at("peak_bytes").integer();
  const std::vector<Json> splits =
      splits_of(kSmallGpt2, fmt::format("--ranks 4 --batch 8 --memory {}KiB", limit / 1024 + 1));
  CHECK(on_mesh(splits, "fsdp=4").at("fits").flag());
  CHECK_FALSE(on_mesh(splits, "fsdp=4").at("recompute").flag());
  CHECK_FALSE(on_mesh(splits, "dp=4").at("fits").flag());
  const std::vector<Json> tighter =
      splits_of(kSmallGpt2, fmt::format("--ranks 4 --batch 8 --memory {}KiB", limit / 1024 - 1));
  CHECK(on_mesh(tighter, "fsdp=4").at("fits").flag());
  CHECK(on_mesh(tighter, "fsdp=4").at("recompute").flag());
  for (std::size_t i = 1; i < splits.size(); ++i) {
    if (!splits[i].at("fits").flag()) continue;
    CHECK(splits[i].at("peak_bytes").integer() <= limit + 1024);
    REQUIRE(splits[i - 1].at("fits").flag());
    CHECK(splits[i - 1].at("seconds").real() <= splits[i].at("seconds").real());
  }
}

TEST_CASE("advise tries a spread of very many splits, and refuses more ranks than its limit") {
  const std::vector<Json> splits = splits_of(kSmallGpt2, "--ranks 1680");
  CHECK(splits.size() < 40);
  for (const char* mesh : {"dp=1680", "fsdp=1680", "fsdp=420,tp=4"}) on_mesh(splits, mesh);
  const Scratch scratch;
  const std::string config = scratch.write("config.json", kSmallGpt2);
  CHECK_THAT(shell(fmt::format("tessera advise '{}' --ranks 65536", config)).errors,
             Mentions("at most 16384 ranks"));
}

TEST_CASE("advise counts what a real step exchanges") {
  const Scratch scratch;
  const Outcome trained = shell(fmt::format(
      "launch 4 train_gpt --mesh fsdp=2,tp=2 --sequence-parallel --config '{}' --batch 8 --context "
      "64 --steps 3 --sample 0 --device cpu --log '{}'",
      scratch.write("config.json", kSmallGpt2), scratch.path("log")));
  CAPTURE(trained.errors);
  REQUIRE(trained.status == 0);
  const Json step = read_json_lines(scratch.path("log")).at(1).value;
  const Json advised = on_mesh(splits_of(kSmallGpt2, "--ranks 4 --batch 8"), "fsdp=2,tp=2");
  CHECK(advised.at("bytes_received").integer() == step.at("bytes_received").integer());
  CHECK(advised.at("collectives").integer() == step.at("collectives").integer());
}

TEST_CASE("advise says what is wrong with a question") {
  const Scratch scratch;
  const std::string ask =
      fmt::format("tessera advise '{}' --ranks 2 ", scratch.write("config.json", kSmallGpt2));
  CHECK_THAT(shell(ask + "--memory 80").errors, Mentions("expected a unit"));
  CHECK_THAT(shell(ask + "--memory 80XB").errors, Mentions("unit"));
  CHECK_THAT(shell(ask + "--context 65").errors, Mentions("at most 64"));
  CHECK_THAT(shell(ask + "--memory '1 kb'").out, Mentions("No split fits"));
}

}  // namespace
}  // namespace tessera::test
