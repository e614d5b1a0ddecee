#include <thread>

#include "collectives/probe.h"
#include "tests/collectives/hosts.h"

using namespace tessera;
using namespace tessera::test;

namespace {

Tensor constant(const Shape& shape, double value, const Mesh& mesh) {
  return full(shape, value).to(mesh.device());
}

int rank_at(const Mesh& mesh, const std::string& axis, int coordinate) {
  return mesh.sub({axis}).ranks()[coordinate];
}

}  // namespace

TEST_CASE("the collectives of an axis involve its line alone, and count once") {
  const RanksPerHost hosts(GENERATE(0, 1));
  const Mesh mesh = Arbitrary(GENERATE(0, 1, 2, 3)).mesh();
  const Shape shape = GENERATE(Shape{}, Shape{3, 0}, Shape{300, 301});
  const Tensor own = constant(shape, rank(), mesh);
  for (const auto& [axis, size] : mesh.axes()) {
    const CommStats before = comm_stats();
    double sum = 0;
    for (int i = 0; i < size; ++i) sum += rank_at(mesh, axis, i);
    barrier(mesh, axis);
    CHECK_SAME(all_reduce(own, mesh, axis), constant(shape, sum, mesh));
    CHECK_SAME(broadcast(own, mesh, axis, size - 1),
               constant(shape, rank_at(mesh, axis, size - 1), mesh));
    CHECK((comm_stats() - before).collectives == (size == 1 ? 0 : shape.numel() == 0 ? 1 : 3));

    // Down the line, as in a pipeline.
    const int here = mesh.coordinate(axis);
    if (here > 0) {
      CHECK_SAME(receive(shape, f32, mesh, axis, here - 1),
                 constant(shape, rank_at(mesh, axis, here - 1), mesh));
    }
    if (here + 1 < size) send(own, mesh, axis, here + 1);
  }
}

TEST_CASE("all_to_all carries parts of any shapes") {
  const RanksPerHost hosts(GENERATE(0, 1));
  const std::int64_t scale = GENERATE(1, 40000);
  const Mesh mesh = line_mesh();
  const auto part = [&](int from, int to) {
    return constant({(from + to) % 3, from == 0 ? scale : 2}, 100 * from + to, mesh);
  };
  std::vector<Tensor> parts, arrived;
  for (int to = 0; to < world_size(); ++to) parts.push_back(part(rank(), to));
  const CommStats traffic = traffic_of([&] { arrived = all_to_all(parts, mesh, "x"); });
  std::int64_t bytes = 0;
  for (int from = 0; from < world_size(); ++from) {
    CHECK_SAME(arrived[from], part(from, rank()));
    if (from != rank()) bytes += 4 * arrived[from].numel();
  }
  CHECK(traffic.bytes_received == bytes);
  CHECK(traffic.collectives == (world_size() > 1 ? 1 : 0));
}

TEST_CASE("started redistributions overlap other collectives, and have gradients") {
  const Mesh mesh = line_mesh();
  const Layout everywhere = Layout::replicated(mesh);
  const Tensor whole = Arbitrary(0).small_integers({GENERATE(5, 500), 101});
  const Tensor shards = distribute(whole, {mesh, {Shard(1)}}).requires_grad_();
  const Tensor terms = place(whole, {mesh, {Partial()}});

  PendingTensor gathered = start_redistribute(shards, everywhere);
  PendingTensor summed = start_redistribute(terms, everywhere);
  start_redistribute(terms, everywhere);
  CHECK_SAME(shards, whole);
  CHECK_SAME(summed.wait(), whole);
  CHECK_SAME(gathered.wait(), whole);
  gathered.wait().backward(whole);
  CHECK_SAME(shards.grad(), whole);

  const Tensor written = shards.detach();
  PendingTensor spoilt = start_redistribute(written, everywhere);
  written.zero_();
  CHECK_THROWS_WITH(spoilt.wait(), Mentions("written"));
}

TEST_CASE("starting a redistribution waits for no other rank") {
  const Mesh mesh = line_mesh();
  // On a GPU, transfers run in the order in which they start.
  if (world_size() < 3 || mesh.device() != Device::cpu) return;
  const Tensor whole = Arbitrary(0).small_integers({30000});
  // Rank 1 starts only once it has heard, through rank 2, that rank 0 has.
  const Mesh pair({{"pair", 2}}, {{0, 1}});
  const Tensor halves = distribute(whole, {pair, {Shard(0)}});
  if (rank() == 1) receive({}, f32, mesh, "x", 2);
  PendingTensor pending = start_redistribute(halves, Layout::replicated(pair));
  if (rank() == 0) send(constant({}, 0, mesh), mesh, "x", 2);
  if (rank() == 2) send(receive({}, f32, mesh, "x", 0), mesh, "x", 1);
  const Tensor arrived = pending.wait();
  if (rank() < 2) CHECK_SAME(arrived, whole);
}

TEST_CASE("bad arguments of collectives are refused by name") {
  const Mesh mesh = line_mesh();
  const Tensor own = constant({2}, 1, mesh);
  CHECK_THROWS_WITH(all_reduce(own, mesh, "y"), Mentions("no axis 'y'"));
  CHECK_THROWS_WITH(broadcast(own, mesh, "x", world_size()), Mentions("coordinates 0 to"));
  CHECK_THROWS_WITH(send(own, mesh, "x", rank()), Mentions("this rank itself"));
  CHECK_THROWS_WITH(all_to_all(std::vector<Tensor>(), mesh, "x"), Mentions("one part for each"));
  CHECK_THROWS_WITH(all_reduce(distribute(own, Layout::replicated(mesh)), mesh, "x"),
                    Mentions("to_local"));
  CHECK_THROWS_WITH(all_reduce(own.clone().requires_grad_(), mesh, "x"), Mentions("detach"));
  if (world_size() == 1) return;
  std::thread([&] { CHECK_THROWS_WITH(barrier(), Mentions("thread")); }).join();
}

TEST_CASE("a probe measures the links that the job has") {
  if (world_size() > 3) return;
  const RanksPerHost hosts(2);
  const Probe probe = measure_topology(default_device());
  CHECK(probe.has_link_within_host == (world_size() > 1));
  CHECK(probe.has_link_between_hosts == (world_size() > 2));
  CHECK(probe.topology.ranks_per_host == std::min(world_size(), 2));
  CHECK_NOTHROW(parse_topology(to_json(probe.topology)));
}
