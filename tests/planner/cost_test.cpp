#include "strategies/cost.h"

#include <algorithm>
#include <numeric>

#include "strategies/merge_tree.h"
#include "strategies/topology.h"
#include "tests/support/catch.h"

using namespace tessera;
using test::Mentions;

TEST_CASE("a merge brings every member all summaries, in order, with few messages") {
  const int size = GENERATE(1, 2, 8, 9, 15, 64, 65, 700);
  std::vector<SmallVector<routing::MergeRound, 2>> rounds;
  for (int member = 0; member < size; ++member) {
    rounds.push_back(routing::merge_rounds(member, size));
  }
  // What a member has merged when it has `left` rounds to go.
  const std::function<std::vector<int>(int, std::size_t)> merged = [&](int member,
                                                                       std::size_t left) {
    if (left == rounds[member].size()) return std::vector{member};
    std::vector<int> all;
    const routing::MergeRound& round = rounds[member][rounds[member].size() - 1 - left];
    REQUIRE(round.receivers.size() < 2 * routing::kMergeRadix);
    for (const int sender : round.senders) {
      const auto& told = rounds[sender][rounds[sender].size() - 1 - left].receivers;
      REQUIRE(std::count(told.begin(), told.end(), member) == (sender == member ? 0 : 1));
      for (const int item : merged(sender, left + 1)) all.push_back(item);
    }
    return all;
  };
  std::vector<int> everybody(size);
  std::iota(everybody.begin(), everybody.end(), 0);
  for (int member = 0; member < size; member += 1 + size / 70) {
    REQUIRE(merged(member, 0) == everybody);
  }
}

TEST_CASE("links between hosts cost more, and a lone rank nothing") {
  const Mesh mesh = Mesh::imagined(parse_axes("8x8x1"));
  const Spec whole = parse_spec(mesh, "f32[4096]:R,R,R");
  CHECK(estimate_redistribution(*parse_spec(mesh, "f32[4096]:S0,R,R"), *whole).seconds >
        2 * estimate_redistribution(*parse_spec(mesh, "f32[4096]:R,S0,R"), *whole).seconds);
  CHECK(estimate_redistribution(*parse_spec(mesh, "f32[4096]:R,R,P"), *whole).seconds == 0);
  CHECK(estimate_merge(mesh, 0b001, 16).seconds > 2 * estimate_merge(mesh, 0b010, 16).seconds);
  CHECK(estimate_merge(mesh, 0b011, 16).bytes_received == 2 * 7 * 16);
  CHECK(estimate_merge(mesh, 0b100, 16).collectives == 0);
}

TEST_CASE("a topology file reads back, and keeps the defaults that it leaves out") {
  const Topology read = parse_topology(
      "\xEF\xBB\xBF{\"ranks_per_host\": 4,\r\n\"cpu\": {\"within_host_gb_per_s\": 2}}");
  CHECK(read.ranks_per_host == 4);
  CHECK(read.cpu.within_host.bandwidth == 2e9);
  CHECK(read.cpu.between_hosts.bandwidth == Topology().cpu.between_hosts.bandwidth);
  CHECK(to_json(parse_topology(to_json(read))) == to_json(read));

  const std::uint64_t version = cost_model_version();
  set_topology({});
  CHECK(cost_model_version() != version);
}

TEST_CASE("a bad topology is refused by name") {
  CHECK_THROWS_WITH(parse_topology("{"), Mentions("bad JSON"));
  CHECK_THROWS_WITH(parse_topology(R"({"ranks_per_hots": 2})"), Mentions("'ranks_per_host'"));
  CHECK_THROWS_WITH(parse_topology(R"({"ranks_per_host": 0})"), Mentions("from 1 to"));
  CHECK_THROWS_WITH(parse_topology(R"({"cpu": {"gflop_per_s": -1}})"), Mentions("gflop_per_s"));
  CHECK_THROWS_WITH(parse_topology(std::string(1 << 20, '[')), Mentions("at most"));
  CHECK_THROWS_WITH(read_topology("no such file.json"), Mentions("no such file.json"));
}
