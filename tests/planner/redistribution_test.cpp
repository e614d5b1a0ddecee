#include <algorithm>
#include <bitset>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "strategies/itinerary.h"
#include "strategies/redistribution_report.h"
#include "strategies/topology.h"
#include "tests/support/catch.h"

using namespace tessera;
using routing::Itinerary;
using routing::Leg;

namespace {

Mesh mesh_of(std::string_view axes, std::vector<int> ranks = {}) {
  return Mesh::imagined(parse_axes(axes), {std::move(ranks)});
}

// A layout, and for each rank a flag for each element that it holds.
struct Holding {
  explicit Holding(Spec given, int ranks) : spec(std::move(given)), flags(ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      const Box box = spec->box(rank);
      for (std::int64_t element = 0; element < spec->numel(); ++element) {
        bool is_held = spec->is_member(rank);
        std::int64_t rest = element;
        for (int dim = spec->rank() - 1; is_held && dim >= 0; rest /= spec->shape[dim--]) {
          const std::int64_t index = rest % spec->shape[dim] - box.start[dim];
          is_held = index >= 0 && index < box.shape[dim];
        }
        flags[rank][element] = is_held;
      }
    }
  }

  Spec spec;
  std::vector<std::bitset<512>> flags;
};

// Every choice of placements, with the axes of a dimension nested both ways.
std::vector<Layout> all_layouts(const Mesh& mesh, std::vector<Placement> choices) {
  std::vector<Layout> layouts;
  const int count = static_cast<int>(std::pow(choices.size(), mesh.ndim()));
  for (int code = 0; code < count; ++code) {
    std::vector<Placement> placements;
    for (int axis = 0, rest = code; axis < mesh.ndim(); ++axis, rest /= choices.size()) {
      placements.push_back(choices[rest % choices.size()]);
    }
    const Layout layout(mesh, placements);
    layouts.push_back(layout);
    for (const Split& split : layout.splits()) {
      if (split.axes.size() == 1) continue;
      layouts.push_back(layout.with_order(split.dim, {split.axes.rbegin(), split.axes.rend()}));
    }
  }
  return layouts;
}

std::vector<Holding> all_holdings(const Mesh& mesh, const Shape& shape, int ranks) {
  std::vector<Holding> holdings;
  for (const Layout& layout : all_layouts(mesh, {Replicate(), Shard(0), Shard(1), Shard(2)})) {
    holdings.emplace_back(make_spec(shape, f32, layout), ranks);
  }
  return holdings;
}

// What the plans of all ranks add up to.
struct Planned {
  Planned(const TensorSpec& from, const TensorSpec& to, int ranks) {
    const Leg leg(from, to);
    std::map<std::pair<int, int>, std::int64_t> balance;
    for (int rank = 0; rank < ranks; ++rank) {
      const Itinerary plan(leg, rank);
      sent.push_back(plan.bytes_sent);
      received.push_back(plan.bytes_received);
      for (const routing::Transfer& send : plan.sends) {
        for (const int peer : send.ranks) balance[{rank, peer}] += send.piece.size();
      }
      for (const routing::Transfer& receive : plan.receives) {
        for (const int peer : plan.partners) balance[{rank, peer}] += receive.piece.size();
        for (const int peer : receive.ranks) {
          if (peer != rank) balance[{peer, rank}] -= receive.piece.size();
        }
      }
      for (const routing::Transfer& swap : plan.swaps) {
        balance[{swap.ranks[0], rank}] -= swap.piece.size();
      }
    }
    for (const auto& [pair, elements] : balance) {
      is_balanced &= elements == 0;
      links.insert(pair);
    }
    total = std::accumulate(received.begin(), received.end(), std::int64_t{0});
    most = *std::max_element(received.begin(), received.end());
    is_balanced &= total == std::accumulate(sent.begin(), sent.end(), std::int64_t{0});
  }

  std::vector<std::int64_t> sent, received;
  std::int64_t total = 0, most = 0;
  bool is_balanced = true;
  std::set<std::pair<int, int>> links;  // Sender and receiver.
};

void check_every_pair(const std::vector<Holding>& sources, const std::vector<Holding>& targets) {
  for (const Holding& from : sources) {
    for (const Holding& to : targets) {
      const int ranks = static_cast<int>(from.flags.size());
      std::vector<std::int64_t> lacking;
      std::int64_t most_held = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        lacking.push_back(4 * (to.flags[rank] & ~from.flags[rank]).count());
        most_held = std::max<std::int64_t>(most_held,
                                           4 * (to.flags[rank].count() + from.flags[rank].count()));
      }
      const Planned planned(*from.spec, *to.spec, ranks);
      const RedistributionReport report = report_redistribution(*from.spec, *to.spec);
      const Traffic estimate = estimate_redistribution(*from.spec, *to.spec);
      INFO(to_string(*from.spec) << " to " << to_string(to.spec->layout));
      REQUIRE(planned.is_balanced);
      REQUIRE(planned.received == lacking);
      REQUIRE(report.total_bytes == planned.total);
      REQUIRE(report.lower_bound_bytes == planned.total);
      REQUIRE(report.bytes_received == planned.most);
      REQUIRE(report.peak_bytes >= most_held);
      REQUIRE(estimate.bytes_received == planned.most);
      REQUIRE(estimate.collectives == (planned.total > 0 ? 1 : 0));
    }
  }
}

// Restores the topology.
struct RanksPerHost {
  explicit RanksPerHost(int count) { set_topology({.ranks_per_host = count}); }
  ~RanksPerHost() { set_topology({}); }
};

}  // namespace

TEST_CASE("every rank receives exactly the elements that it lacks") {
  const Mesh mesh = mesh_of(GENERATE("2x4", "2x2x2"));
  const Shape shape = GENERATE(Shape{8, 8, 8}, Shape{5, 7, 3}, Shape{1, 2, 9});
  const std::vector<Holding> holdings = all_holdings(mesh, shape, 8);
  check_every_pair(holdings, holdings);
}

TEST_CASE("the same holds across hosts, and between meshes that overlap or not") {
  const RanksPerHost hosts(3);
  const std::vector<Holding> holdings = all_holdings(mesh_of("2x3"), {5, 7, 3}, 10);
  check_every_pair(holdings, holdings);
  check_every_pair(holdings, all_holdings(mesh_of("2x2", {7, 1, 6, 4}), {5, 7, 3}, 10));
  check_every_pair(holdings, all_holdings(mesh_of("3", {9, 8, 7}), {5, 7, 3}, 10));
}

TEST_CASE("a reduction costs no more than any reduce-scatter and the least exchange after it") {
  const Mesh mesh = mesh_of(GENERATE("2x4", "2x2x2"));
  const Shape shape = GENERATE(Shape{128, 128}, Shape{131, 127});
  const std::vector<Layout> layouts =
      all_layouts(mesh, {Replicate(), Shard(0), Shard(1), Partial()});
  for (const Layout& pending : layouts) {
    if (!pending.pending()) continue;
    const Spec from = make_spec(shape, f32, pending);
    for (const Layout& layout : layouts) {
      const Spec to = make_spec(shape, f32, layout);
      INFO(to_string(*from) << " to " << to_string(layout));
      const Planned planned(*from, *to, 8);
      const RedistributionReport report = report_redistribution(*from, *to);
      REQUIRE(planned.is_balanced);
      REQUIRE(report.total_bytes == planned.total);
      REQUIRE(report.bytes_received == planned.most);
      REQUIRE(report.lower_bound_bytes <= planned.total);
      REQUIRE(report.collectives == (planned.total > 0 ? 1 : 0));
      if (layout.pending()) continue;

      // Each group of parts sends all but one of them, and nothing cuts finer than the axes.
      int parts = 1;
      std::int64_t held = 0;
      for (int axis = 0; axis < mesh.ndim(); ++axis) {
        if (pending.placements()[axis].is_pending()) parts *= mesh.size(axis);
      }
      for (int rank = 0; rank < 8; ++rank) held += 4 * from->box(rank).shape.numel();
      for (int dim = 0; dim < 2; ++dim) {
        if (pending.split_of(dim) != nullptr) continue;
        Layout scattered = pending;
        for (int axis = 0; axis < mesh.ndim(); ++axis) {
          if (pending.placements()[axis].is_pending()) scattered = scattered.with(axis, Shard(dim));
        }
        const auto rest = report_redistribution(*make_spec(shape, f32, scattered), *to);
        REQUIRE(planned.total <= held / parts * (parts - 1) + rest.lower_bound_bytes);
      }
    }
  }
}

TEST_CASE("a small reduction takes one round, and a value becomes pending without sending") {
  const Mesh mesh = mesh_of("4");
  const auto plan = [&](const char* from, const char* to) {
    return Itinerary(Leg(*parse_spec(mesh, from), *parse_spec(mesh, to)), 1);
  };
  CHECK(plan("f32[64]:P", "f32[64]:R").swaps.empty());
  CHECK(plan("f32[65536]:P", "f32[65536]:R").bytes_received == 2 * 3 * 65536);
  CHECK(plan("f32[64]:S0", "f32[64]:P(max)").bytes_received == 0);
  CHECK(plan("f32[64]:R", "f32[64]:P(avg)").bytes_received == 0);
}

TEST_CASE("pieces come from the same host where one has them") {
  const RanksPerHost hosts(GENERATE(2, 3, 4));
  const std::vector<Holding> holdings = all_holdings(mesh_of("2x3"), {6, 6, 2}, 6);
  for (const Holding& from : holdings) {
    for (const Holding& to : holdings) {
      for (const auto& [sender, receiver] : Planned(*from.spec, *to.spec, 6).links) {
        for (int other = 0; other < 6 && host_of(sender) != host_of(receiver); ++other) {
          const bool is_replica = from.flags[other] == from.flags[sender];
          REQUIRE(!(is_replica && host_of(other) == host_of(receiver)));
        }
      }
    }
  }
}

TEST_CASE("replicas share the sending") {
  const auto most_sent = [](const Spec& from, const Spec& to) {
    const std::vector<std::int64_t> sent = Planned(*from, *to, 8).sent;
    return *std::max_element(sent.begin(), sent.end());
  };
  const Mesh mesh = mesh_of("4x2");
  CHECK(most_sent(parse_spec(mesh, "u8[8]:R,S0"), parse_spec(mesh, "u8[8]:R,R")) == 4);
  CHECK(most_sent(parse_spec(mesh, "u8[8]:R,S0"), parse_spec(mesh, "u8[8]:S0,R")) == 2);
  CHECK(most_sent(parse_spec(mesh_of("4"), "u8[8]:R"),
                  parse_spec(mesh_of("4", {4, 5, 6, 7}), "u8[8]:R")) == 8);
}

TEST_CASE("figures for 4096 ranks agree with single ranks' plans, and staging is bounded") {
  const Mesh mesh = mesh_of("16x16x16");
  const char* from_text = GENERATE("S0,S1,S2", "S0,S0,S0", "P,S0,R", "P,P,P");
  const char* to_text = GENERATE("R,R,R", "S1,S1,S1", "S2,R,S0", "S0,P,P");
  const Spec from = make_spec({4099, 4096, 64}, f32, parse_layout(mesh, from_text));
  const Spec to = make_spec(from->shape, f32, parse_layout(mesh, to_text));
  const RedistributionReport report = report_redistribution(*from, *to);
  const Leg leg(*from, *to);
  for (const int rank : {0, 1, 273, 4095}) {
    CHECK(Itinerary(leg, rank).bytes_received <= report.bytes_received);
  }
  const std::int64_t held = 4 * (from->box(0).shape.numel() + to->box(0).shape.numel());
  CHECK(report.peak_bytes <= held + (64 << 20));
  const Traffic estimate = estimate_redistribution(*from, *to);
  CHECK(estimate.bytes_received <= report.bytes_received);
  CHECK(estimate.bytes_received >= 0.99 * report.bytes_received);
}

TEST_CASE("figures for a long axis equal the sum of all ranks' plans") {
  const Mesh mesh = mesh_of("20x2x2");
  const Spec from = parse_spec(mesh, "f32[203,101]:S0,P,S0");
  const Layout layout = parse_layout(mesh, GENERATE("S1,R,P", "S1,S0,R", "S0,R,P", "R,S0,P"));
  const Spec to = make_spec(from->shape, f32, layout);
  CHECK(report_redistribution(*from, *to).total_bytes == Planned(*from, *to, 80).total);
}

TEST_CASE("the slices of a piece are its elements, each once and in order") {
  const routing::Piece piece = {{{1, 0, 2}, {3, 4, 5}}, GENERATE(0, 7), GENERATE(23, 60)};
  const int slices = GENERATE(1, 2, 7, 100);
  std::int64_t next = piece.begin;
  for (int slice = 0; slice < slices; ++slice) {
    for (const Box& box : boxes_of(piece, slice, slices)) {
      REQUIRE((box.start[0] - 1) * 20 + box.start[1] * 5 + box.start[2] - 2 == next);
      next += box.shape.numel();
      REQUIRE((box.start[0] + box.shape[0] - 2) * 20 + (box.start[1] + box.shape[1] - 1) * 5 +
                  box.start[2] + box.shape[2] - 2 ==
              next);
    }
  }
  CHECK(next == piece.end);
}
