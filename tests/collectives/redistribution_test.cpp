#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "collectives/checks.h"
#include "collectives/redistribute.h"
#include "collectives/summaries.h"
#include "src/array/elementwise.h"
#include "src/dispatch/movement.h"
#include "strategies/redistribution_report.h"
#include "tests/collectives/hosts.h"

using namespace tessera;
using namespace tessera::test;

namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

std::vector<double> values_of(const Array& array) {
  std::vector<double> values(array.numel());
  download(values.data(), cast(array, f64));
  return values;
}

Array array_of(const std::vector<double>& values, DType dtype) {
  return cast(upload(values.data(), {std::ssize(values)}, f64, default_device()), dtype);
}

// Every rank's number.
std::vector<std::int64_t> from_all(std::int64_t number) {
  std::vector<std::int64_t> all(world_size());
  download(all.data(),
           gather_summaries(line_mesh(), 1, upload(&number, {}, i64, default_device()), 0));
  return all;
}

// Some of the ranks, in any order.
Mesh some_ranks(Arbitrary& any) {
  std::vector<int> ranks(world_size());
  std::iota(ranks.begin(), ranks.end(), 0);
  for (int i = 1; i < world_size(); ++i) std::swap(ranks[i], ranks[any.integer(0, i)]);
  const int count = any.integer(1, world_size());
  ranks.resize(count);
  const int rows = count % 2 == 0 ? 2 : 1;
  return Mesh({{"a", rows}, {"b", count / rows}}, {ranks});
}

// Only the members of a mesh hold anything.
Tensor placed(const Tensor& whole, const Layout& layout) {
  if (layout.mesh().size() == world_size()) return place(whole, layout);
  return distribute(whole, layout);
}

void check_value(const Tensor& moved, const Tensor& whole) {
  const Tensor resolved = relayout(moved, moved.layout().resolved());
  if (!moved.mesh().contains(rank())) return;
  const Array want = whole.impl().local.crop(resolved.impl().spec->box(rank()));
  const bool is_equal = values_of(resolved.impl().local) == values_of(want);
  CHECK(is_equal);
}

void check_redistribution(const Tensor& whole, const Layout& from, const Layout& to) {
  INFO(fmt::format("{}{} from {} on {} to {} on {}", whole.dtype(), whole.shape(), from,
                   from.mesh(), to, to.mesh()));
  const Tensor source = placed(whole, from);
  Tensor moved;
  const CommStats traffic = traffic_of([&] { moved = redistribute(source, to); });
  check_value(moved, whole);

  const RedistributionReport report =
      report_redistribution(*source.impl().spec, *moved.impl().spec);
  const std::vector<std::int64_t> sent = from_all(traffic.bytes_sent);
  const std::vector<std::int64_t> received = from_all(traffic.bytes_received);
  const std::vector<std::int64_t> calls = from_all(traffic.collectives);
  CHECK(std::accumulate(sent.begin(), sent.end(), std::int64_t{0}) == report.total_bytes);
  CHECK(std::accumulate(received.begin(), received.end(), std::int64_t{0}) == report.total_bytes);
  CHECK(*std::max_element(received.begin(), received.end()) == report.bytes_received);
  CHECK(*std::max_element(calls.begin(), calls.end()) == report.collectives);
}

// The value of one part on each rank.
std::vector<double> resolve_parts(const Placement& pending, DType dtype,
                                  const std::vector<double>& part) {
  const Shape shape = {std::ssize(part)};
  const Spec from = make_spec(shape, dtype, {line_mesh(), {pending}});
  const Spec to = make_spec(shape, dtype, Layout::replicated(line_mesh()));
  return values_of(move({*find_route(from, to), array_of(part, dtype)}));
}

}  // namespace

TEST_CASE("random redistributions keep every value and move the planned bytes") {
  const RanksPerHost hosts(GENERATE(0, 1, 2));
  for (int seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    Arbitrary any(seed);
    const bool changes_mesh = any.one_in(3);
    const Mesh from = changes_mesh && any.one_in(2) ? some_ranks(any) : any.mesh();
    const Mesh to = changes_mesh ? some_ranks(any) : from;
    const Shape shape = any.one_in(10) ? Shape{any.integer(1, 3), 211, 409} : any.shape();
    const Tensor whole = any.small_integers(shape, std::array{f32, f64, bf16, i32}[seed % 4]);
    const Layout source = any.layout(from, shape);
    check_redistribution(whole, source, any.layout(to, shape));
  }
}

TEST_CASE("a transfer of many rounds keeps its values within bounded staging") {
  if (world_size() > 3) return;
  const RanksPerHost hosts(GENERATE(0, 1));
  const Mesh mesh = line_mesh();
  const Placement from = GENERATE(Placement(Shard(1)), Placement(Partial()));
  const Placement to = GENERATE(Placement(Shard(0)), Placement(Replicate()));
  const Tensor whole = Arbitrary(1).small_integers({3001, 3511});
  const Tensor source = place(whole, {mesh, {from}});
  reset_peak_memory(mesh.device());
  const Tensor moved = redistribute(source, {mesh, {to}});
  const MemoryStats memory = memory_stats(mesh.device());
  CHECK(memory.peak - memory.in_use <= (34 << 20));
  check_value(moved, whole);
}

// It needs 5 GB, so it runs only when asked for:  scripts/launch 2 test_collectives [large]
TEST_CASE("a tensor of over 2 GiB arrives whole", "[.large]") {
  if (world_size() != 2) return;
  const RanksPerHost hosts(GENERATE(0, 1));
  const Shape shape = {(std::int64_t{9} << 28) + 1};
  const auto on = [&](int holder) {
    return make_spec(shape, u8, Layout::replicated(Mesh({{"one", 1}}, {{holder}})));
  };
  const Array local = filled(rank() == 0 ? shape : Shape{1}, 7, u8, default_device());
  fill(local.narrow(0, local.numel() - 1, 1), 9);
  const auto route = find_route(on(0), on(1));
  const Move job[] = {{*route, local}};
  const Array arrived = GENERATE(true, false) ? move(job[0]) : start_moves(job)->finish()[0];
  if (rank() == 0) return;
  const Array sum({1}, i64, default_device());
  reduce_into(sum, arrived, Reduce::sum);
  CHECK(values_of(sum)[0] == 7.0 * shape[0] + 2);
}

TEST_CASE("many tensors share one collective, waited for at once or later") {
  const RanksPerHost hosts(GENERATE(0, 2));
  const bool is_started = GENERATE(false, true);
  for (int seed = 0; seed < 5; ++seed) {
    CAPTURE(seed);
    Arbitrary any(seed);
    const Mesh mesh = any.mesh();
    std::vector<Tensor> wholes, sources;
    std::vector<Layout> layouts;
    for (int i = 0; i < 40; ++i) {
      const Shape shape = any.one_in(8) ? Shape{307, any.integer(100, 400)} : any.shape();
      wholes.push_back(any.small_integers(shape, any.one_in(2) ? f32 : f16));
      sources.push_back(place(wholes.back(), any.layout(mesh, shape)));
      layouts.push_back(any.layout(mesh, shape));
    }
    Tensors moved;
    const CommStats traffic = traffic_of([&] {
      moved = is_started ? start_relayouts(sources, layouts)() : relayout_all(sources, layouts);
    });
    CHECK(traffic.collectives == (world_size() > 1 ? 1 : 0));
    for (int i = 0; i < 40; ++i) check_value(moved[i], wholes[i]);
  }
}

TEST_CASE("a value passes through every combiner exactly") {
  const std::vector<Placement> combiners = {Partial(),
                                            Partial(Reduce::avg),
                                            Partial(Reduce::prod),
                                            Partial(Reduce::max),
                                            Partial(Reduce::min),
                                            Partial(Reduce::all),
                                            Partial(Reduce::any),
                                            NormPartial(2),
                                            NormPartial(1),
                                            NormPartial(0),
                                            NormPartial(3),
                                            NormPartial(-1.5),
                                            NormPartial(kInfinity),
                                            NormPartial(-kInfinity)};
  int seed = 0;
  for (const Placement& first : combiners) {
    for (const Placement& second : combiners) {
      Arbitrary any(++seed);
      const bool is_bool = first.reduce >= Reduce::all || second.reduce >= Reduce::all;
      if (is_bool && first.kind != second.kind) continue;
      const Mesh mesh = any.mesh();
      const Shape shape = {any.integer(1, 9), 5};
      const Tensor whole = is_bool ? any.normal(shape) > 0
                                   : abs(any.normal(shape, std::array{f32, f64, f16}[seed % 3]));
      Tensor moved = distribute(whole, any.layout(mesh, shape, false));
      for (const Placement& pending : {first, second}) {
        Layout layout = any.layout(mesh, shape, false);
        for (int axis = 0; axis < mesh.ndim(); ++axis) {
          if (!any.one_in(3)) layout = layout.with(axis, pending);
        }
        moved = redistribute(moved, layout);
      }
      CAPTURE(first, second, mesh);
      check_value(moved, whole);
    }
  }
  check_before_read();
}

TEST_CASE("parts combine without overflow, in the accumulator's precision, passing NaN on") {
  const int n = world_size();
  if (n == 1) return;
  const bool is_first = rank() == 0, is_last = rank() == n - 1;
  const double nan = std::nan("");
  for (const Placement& pending : std::vector<Placement>{Partial(Reduce::max), Partial(Reduce::min),
                                                         NormPartial(2), NormPartial(kInfinity)}) {
    for (const double value :
         resolve_parts(pending, f32, {is_first ? nan : 1, is_last ? nan : 1})) {
      CHECK(std::isnan(value));
    }
  }
  const double side = is_first ? 3 : is_last ? 4 : 0;
  const double huge = std::ldexp(1, 1000);
  CHECK(resolve_parts(NormPartial(2), f64, {side * huge, side / huge, 0}) ==
        std::vector{5 * huge, 5 / huge, 0.0});
  CHECK(resolve_parts(NormPartial(2), f16, {side * 100})[0] == 500);
  CHECK(resolve_parts(NormPartial(-1), f32, {double(n)})[0] == 1);
  if (n > 2) {
    CHECK(resolve_parts(Partial(), f16, {rank() < 2 ? 6e4 : is_last ? -6e4 : 0})[0] == 6e4);
  }
  CHECK(resolve_parts(Partial(), i8, {is_first || is_last ? 100.0 : 0})[0] == -56);
  CHECK(resolve_parts(Partial(Reduce::avg), f32, {double(rank())})[0] == (n - 1) / 2.0);
  CHECK(resolve_parts(Partial(Reduce::avg), f64, {is_first ? 1.7e308 : 1.6e308})[0] < 1.7e308);
  // A sum of -1 and one of n + 1, from parts of both signs.
  CHECK(resolve_parts(Partial(Reduce::avg), i32,
                      {is_first  ? -3.0 * n
                       : is_last ? 3.0 * n - 1
                                 : 0,
                       is_first  ? 3.0 * n
                       : is_last ? 1.0 - 2 * n
                                 : 0}) == std::vector{0.0, 1.0});
  CHECK(resolve_parts(Partial(Reduce::all), boolean, {1, is_last ? 0.0 : 1}) ==
        std::vector{1.0, 0.0});
}

TEST_CASE("replicas of a rounded sum hold the same bits") {
  const RanksPerHost hosts(GENERATE(0, 1));
  const std::int64_t size = GENERATE(100, 100000);
  const Tensor sum = all_reduce(Arbitrary(rank()).normal({size}), line_mesh(), "x");
  CHECK_NOTHROW(from_local(sum, Layout::replicated(line_mesh())));
}

TEST_CASE("a fault reaches the ranks that receive its data") {
  const RanksPerHost hosts(GENERATE(0, 1));
  const Mesh mesh = line_mesh();
  std::vector<int> values(GENERATE(1, 50000) * world_size(), 1);
  values.back() = 0;
  const Tensor shards = distribute(tensor(values), {mesh, {Shard(0)}});
  const Tensor rest = 1 % shards;
  synchronize();
  CHECK_THROWS_WITH(full_tensor(rest), Mentions("divided by zero"));
  CHECK_NOTHROW(full_tensor(shards));
}

TEST_CASE("summaries gather and merge in mesh order") {
  const RanksPerHost hosts(GENERATE(0, 2));
  const std::int64_t size = GENERATE(1, 100000);
  const Mesh mesh = Arbitrary(GENERATE(0, 1, 2, 3)).mesh();
  const Device device = mesh.device();
  for (AxisSet axes = 0; axes < AxisSet{1} << mesh.ndim(); ++axes) {
    std::vector<double> members;
    double digits = 0;
    for (const int member : mesh.ranks()) {
      bool is_in_line = true;
      for (int axis = 0; axis < mesh.ndim(); ++axis) {
        is_in_line &=
            (axes >> axis & 1) || mesh.coordinates_of(member)[axis] == mesh.coordinate(axis);
      }
      if (!is_in_line) continue;
      members.push_back(member);
      digits = digits * 16 + member;
    }
    const Array stacked = gather_summaries(mesh, axes, filled({size}, rank(), f64, device), 0);
    CHECK(values_of(stacked.select(1, size - 1)) == members);

    // Joining digits is associative, but shows any change of order.
    const Combine join = [](const Array& merged, const Array& parts) {
      const std::vector<double> pairs = values_of(parts);
      std::vector<double> joined = {0, 1};
      for (std::size_t i = 0; i < pairs.size(); i += 2) {
        joined = {joined[0] * pairs[i + 1] + pairs[i], joined[1] * pairs[i + 1]};
      }
      copy(merged, array_of(joined, f64));
    };
    const CommStats traffic = traffic_of([&] {
      const Array own = array_of({double(rank()), 16}, f64);
      CHECK(values_of(merge_summaries(mesh, axes, own, 0, join))[0] == digits);
    });
    CHECK(traffic.collectives == estimate_merge(mesh, axes, 16).collectives);
    CHECK(traffic.bytes_received <= estimate_merge(mesh, axes, 16).bytes_received);
  }
}

TEST_CASE("a dry run counts what a real one moves") {
  for (int seed = 0; seed < 30; ++seed) {
    Arbitrary any(seed);
    const Mesh mesh = any.mesh();
    const Shape shape = seed % 5 == 0 ? Shape{301, 299} : any.shape();
    const Tensor source = place(any.small_integers(shape), any.layout(mesh, shape));
    const Layout layout = any.layout(mesh, shape);
    const auto work = [&] {
      redistribute(source, layout);
      gather_summaries(mesh, 1, Array({3}, f32, mesh.device()), 0);
      barrier();
    };
    const CommStats real = traffic_of(work);
    this_process.dry_run = true;
    const CommStats dry = traffic_of(work);
    this_process.dry_run = false;
    CHECK(std::memcmp(&real, &dry, sizeof(real)) == 0);
  }
}
