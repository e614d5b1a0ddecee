// Input beyond the limits of docs/limits.md is refused by a program that has a GiB of memory.
#include <unistd.h>

#include "src/array/sanitizer.h"
#include "tests/cli/shell.h"

namespace tessera::test {
namespace {

void check_refused(const std::string& arguments, const std::string& cause) {
#ifdef TESSERA_HAS_ASAN
  const char* cap = "";  // Its shadow memory would count.
#else
  const char* cap = "ulimit -d 1048576;";
#endif
  const Outcome outcome = shell(fmt::format("{} OPENBLAS_NUM_THREADS=1 {}", cap, arguments));
  CAPTURE(arguments);
  CHECK(outcome.status != 0);
  CHECK_THAT(outcome.errors, Mentions(cause));
  CHECK(outcome.errors.size() < 1000);
}

std::string repeated(std::string_view part, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += part;
  return text;
}

TEST_CASE("a file of a terabyte is refused unread") {
  const Scratch scratch;
  const auto huge = [&](std::string_view name, std::string_view start = "") {
    const std::string path = scratch.write(name, start);
    REQUIRE(truncate(path.c_str(), std::int64_t{1} << 40) == 0);
    return "'" + path + "'";
  };
  check_refused("tessera verify " + huge("cases.jsonl"), "the limit is 8000000");
  check_refused("tessera advise --ranks 2 " + huge("config.json"), "the limit is 100000000");
  check_refused("tessera inspect " + huge("a.safetensors.index.json"), "the limit is 100000000");
  check_refused("tessera inspect " + huge("a.safetensors", "\1\1\1\1\1"), "the limit is 100000000");
  check_refused("tessera inspect " + huge("a.npy", "\x93NUMPY\2\1\1\1\1"), "the limit is 65535");
  check_refused("TESSERA_TOPOLOGY=" + huge("topology.json") + " tessera plan exp 'f32[2]' --mesh 2",
                "at most 16384 bytes");
  huge("manifest");
  check_refused("tessera inspect '" + scratch.path(".") + "'", "the limit is 100000000");
}

TEST_CASE("input without an end, or of too many parts, is refused") {
  const Scratch scratch;
  check_refused("yes | tessera verify /dev/stdin", "beyond the limit of 8000000 bytes");
  check_refused(fmt::format("tessera verify '{}'", scratch.write("a", repeated("\n", 2'000'001))),
                "more than 2000000 lines");
  check_refused(fmt::format("tessera advise --ranks 2 '{}'",
                            scratch.write("b", "[" + repeated("0,", 4'000'000))),
                "more than 4000000 values");
}

TEST_CASE("shapes that overflow are refused") {
  check_refused("tessera show 'f32[4294967296,4294967296]' --mesh 2", "2^56");
  check_refused("tessera plan matmul 'f32[4294967296,1]' 'f32[1,4294967296]' --mesh 2", "2^56");
  check_refused("tessera plan reshape 'f32[4]' --arg 'shape=[4294967296,4294967296]' --mesh 2",
                "2^56");
  check_refused("tessera show 'f32[2]' --mesh 65536x65536", "at most 1048576 ranks");
}

}  // namespace
}  // namespace tessera::test
