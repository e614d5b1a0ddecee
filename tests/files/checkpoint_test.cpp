// What a checkpoint holds, and what loading refuses.
#include <tessera/io/checkpoint.h>

#include <cmath>
#include <cstdio>

#include "src/io/checkpoint/manifest.h"
#include "src/io/paths.h"
#include "tests/files/limits.h"
#include "tests/support/shared_folder.h"
#include "tests/support/tensors.h"

namespace tessera::test {
namespace {

using namespace std::string_literals;

Checkpoint saved(const SharedFolder& folder, const State& state, std::int64_t step = 1) {
  Checkpoints checkpoints(folder.path());
  checkpoints.save(step, state);
  return *checkpoints.latest();
}

// At times it leaves ranks out.
Mesh any_mesh(Arbitrary& any) {
  if (!any.one_in(3)) return any.mesh();
  std::vector<int> ranks = {world_size() - 1};
  if (world_size() > 2) ranks.push_back(1);
  return Mesh({{"few", static_cast<int>(ranks.size())}}, {.ranks = ranks});
}

Tensor on_all_ranks(const Tensor& tensor) {
  if (!tensor.layout().has_mesh()) return tensor;
  return redistribute(tensor, Layout::replicated(line_mesh()));
}

TEST_CASE("a checkpoint saved under any layouts loads under any others") {
  const SharedFolder folder;
  Checkpoints checkpoints(folder.path("dossier é/run 1"));
  for (int seed = 0; seed < 10; ++seed) {
    Arbitrary any(seed);
    NamedTensors wholes, from, to;
    for (const DType dtype : kDTypes) {
      // Large ones span many blocks, and replicas share them.
      const Shape shape = dtype == f64 ? Shape{any.integer(1, 300), 517} : any.shape();
      const Tensor whole = any.small_integers(shape, i64).to(dtype);
      const auto placed = [&](const Tensor& values) {
        if (any.one_in(6)) return values;
        const Mesh mesh = any_mesh(any);
        const bool sums = dtype != boolean && dtype != u8 && mesh.size() == world_size();
        return place(values, any.layout(mesh, shape, sums));
      };
      wholes.emplace_back(to_string(dtype), whole);
      from.emplace_back(to_string(dtype), placed(whole.clone()));
      to.emplace_back(to_string(dtype), placed(ones_like(whole)));
    }
    checkpoints.save(seed, State().add("model", from));
    for (const auto& named : from) named.second.zero_();
    CHECK(checkpoints.resume(State().add("model", to)) == seed);
    checkpoints.latest()->verify();
    for (std::size_t i = 0; i < wholes.size(); ++i) {
      CAPTURE(seed, from[i].second.layout(), to[i].second.layout());
      CHECK_SAME(on_all_ranks(to[i].second), wholes[i].second);
    }
  }
}

TEST_CASE("an empty shard survives a change of mesh") {
  const SharedFolder folder;
  const Mesh mesh = all_meshes().back();
  const Tensor nested = zeros({5}, {mesh, std::vector<Placement>(mesh.ndim(), Shard(0))}, {i64});
  saved(folder, State().add("x", arange(5, {line_mesh(), {Shard(0)}})))
      .load(State().add("x", nested));
  CHECK_SAME(nested, arange(5));
}

TEST_CASE("variables and random state come back exactly") {
  const SharedFolder folder;
  std::int64_t position = INT64_MIN;
  double best = 0.1 + 0.2, worst = -INFINITY;
  std::string note = "é\n\"", bytes = "\xFF\0\x80"s;
  Generator own = {UINT64_MAX - rank(), 7};
  State state;
  state.add("position", &position).add("best", &best).add("worst", &worst);
  state.add("note", &note).add("bytes", &bytes).add("own", &own);
  const Layout rows(line_mesh(), {Shard(0)});
  if (rank() == 0) rand({1});

  const Checkpoint checkpoint = saved(folder, state);
  const Tensor shared = rand({5}, rows);
  const auto alone = rand({1}).item<float>();
  position = 0, best = worst = 0, note = bytes = "", own = {};
  checkpoint.load(state);
  CHECK((position == INT64_MIN && best == 0.1 + 0.2 && worst == -INFINITY));
  CHECK((note == "é\n\"" && bytes == "\xFF\0\x80"s));
  CHECK(own == Generator{UINT64_MAX - rank(), 7});
  CHECK_SAME(rand({5}, rows), shared);
  CHECK(rand({1}).item<float>() == alone);
  CHECK(checkpoint.text("note") == note);
  CHECK_THROWS_WITH(checkpoint.integer("best"), Mentions("has the real 'best'"));
  manual_seed(0);
}

TEST_CASE("ranks must save the same state, and copies on sub-meshes must be equal") {
  if (world_size() != 4) return;
  const SharedFolder folder;
  const Mesh mesh({{"dp", 2}, {"tp", 2}});
  const Layout halves(mesh.sub({"tp"}), {Shard(0)});
  std::int64_t own = rank() / 3;
  const auto refuses = [&](const State& state, const std::string& cause) {
    CHECK_THROWS_WITH(saved(folder, state), Mentions(cause));
  };
  refuses(State().add("own", &own), "rank 0 has 'own' as 0, but rank 3 has 'own' as 1");
  refuses(rank() == 2 ? State().add("more", &own) : State(), "rank 2 has 'more'");
  refuses(State().add("own", tensor(own)), "rank 3 has 'own'");
  refuses(State().add("own", to_local(ones({4}, halves))), "from_local");
  refuses(State().add("own", full({4}, mesh.coordinate("dp"), halves)), "values of 'own'");
  CHECK(io::names_in(folder.path()) == std::vector{".tessera-lock"s});

  const Tensor other = zeros({5}, {mesh.sub({"dp"}), {Shard(0)}}, {i64});
  saved(folder, State().add("x", arange(5, halves))).load(State().add("x", other));
  CHECK_SAME(other, arange(5));
}

TEST_CASE("replicas share the writing, and a rank reads only its part") {
  const SharedFolder folder;
  const Shape shape = {1200, 600};
  const std::int64_t share = shape.numel() * 4 / world_size();
  const Checkpoint checkpoint =
      saved(folder, State().add("x", ones(shape, Layout::replicated(line_mesh()))));
  CHECK(io::read_manifest(checkpoint.path()).file_bytes[rank()] == share);
  const State rows = State().add("x", zeros(shape, {line_mesh(), {Shard(0)}}));
  // Once to check, and once to load.
  CHECK(bytes_moved("rchar", [&] { checkpoint.load(rows); }) < 2 * share * 1.02);
}

TEST_CASE("a damaged or mismatched checkpoint is refused on all ranks, and changes nothing") {
  const SharedFolder folder;
  const Layout rows(line_mesh(), {Shard(0)});
  std::int64_t count = 1;
  const Tensor first = ones({12}, rows), second = ones({12000}, rows);
  const State state = State().add("count", &count).add("first", first).add("second", second);
  saved(folder, state, 1);
  saved(folder, state, 2);
  count = 0, first.zero_();
  Checkpoints checkpoints(folder.path());
  const auto refuses = [&](const State& given, const std::string& cause) {
    CHECK_THROWS_WITH(
        checkpoints.resume(given),
        Mentions(cause) && Mentions("To go back to '" + folder.path("step-00000001")));
    CHECK(count == 0);
    CHECK_SAME(first, zeros({12}));
  };
  const State partial = State().add("count", &count).add("first", first);
  refuses(partial, "has 'second', which the state does not name");
  refuses(State(partial).add("secund", second), "did you mean 'second'");
  refuses(State(partial).add("second", ones({12})),
          "as f32[12000], but the state has it as f32[12]");
  refuses(State(partial).add("second", second.to(bf16)), "has it as bf16[12000]");
  refuses(State(partial).add("second", &count), "has the tensor 'second'");

  const auto refuses_with = [&](const std::string& name, const std::string& bytes,
                                const std::string& cause) {
    const std::string path = "step-00000002/" + name, sound = folder.read(path);
    folder.write(path, bytes);
    refuses(state, cause);
    if (name == "manifest") CHECK_THROWS_WITH(checkpoints.latest(), Mentions("To go back to"));
    CHECK_THROWS_WITH(Checkpoint(folder.path()).verify(), Mentions(cause) && Mentions(path));
    folder.write(path, sound);
  };
  const auto flipped = [](std::string bytes, std::size_t at) { return bytes[at] ^= 1, bytes; };
  const std::string last = fmt::format("rank-{:05}.bin", world_size() - 1);
  const std::string data = folder.read("step-00000002/" + last);
  const std::string manifest = folder.read("step-00000002/manifest");
  refuses_with(last, flipped(data, 9000), "tensor 'second'");
  refuses_with(last, flipped(data, data.size() - 1), "do not match their checksum");
  refuses_with(last, data.substr(0, 5000), "cut short");
  refuses_with(last, folder.read("step-00000001/" + last), "from another checkpoint");
  refuses_with("manifest", flipped(manifest, 100), "does not match its checksum");
  refuses_with("manifest", manifest.substr(0, 100), "cut short");
  refuses_with("manifest", "", "does not start with");
  refuses_with("manifest", "tessera checkpoint 2 and anything", "it has format 2");

  checkpoints.resume(partial, {.allow_unused = true});
  CHECK_SAME(first, ones({12}));
  count = 0, first.zero_();
  for (const std::string& name : {last, "manifest"s}) {
    const std::string sound = folder.read("step-00000002/" + name);
    SharedFolder::once([&] { std::remove(folder.path("step-00000002/" + name).c_str()); });
    refuses(state, name + "': No such file");
    folder.write("step-00000002/" + name, sound);
  }
}

TEST_CASE("a manifest that contradicts itself is refused, whatever its checksum") {
  const auto refuses = [](const char* shape, const char* cuts, const char* ranks,
                          const char* cause) {
    CHECK_THROWS_WITH(
        io::parse_manifest(io::sealed(fmt::format(
            R"({{"step":1,"id":"1","ranks":2,"variables":[],"tensors":[{{"name":"x","dtype":"f32",)"
            R"("layout":"","shape":{},"cuts":{},"ranks":"{}"}}]}})",
            shape, cuts, ranks))),
        Mentions(cause));
  };
  refuses("[4]", "[]", "0", "one text for each dimension");
  refuses("[4]", R"(["0 3"])", "0", "rising from 0 to 4");
  refuses("[4]", R"(["0 5 4"])", "0 1", "rising from 0 to 4");
  refuses("[4]", R"(["0 2 4"])", "0", "2 ranks below 2");
  refuses("[4]", R"(["0 4"])", "2", "1 ranks below 2");
  refuses("[4]", R"(["0 4"])", "../0", "numbers with a space");
  refuses("[4294967296,4294967296]", "[]", "", "more than 2^56");
}

// Four ranks wrote it on a 2x2 mesh. It must load for as long as format 1 is read.
TEST_CASE("a checkpoint of format 1 loads") {
  const Layout columns(line_mesh(), {Shard(-1)});
  const Tensor matrix = zeros({5, 3}, columns), half = zeros({7}, columns, {bf16});
  const Tensor none = zeros({0, 2}, columns), count = tensor(0);
  Generator each = {99, 99};
  State state;
  state.add("matrix", matrix).add("half", half).add("none", none).add("count", count);
  const Checkpoint checkpoint(FIXTURES "/format-1");
  checkpoint.verify();
  checkpoint.load(state.add("each", &each), {.allow_unused = true});
  CHECK(checkpoint.step() == 12);
  CHECK_SAME(matrix, reshape(arange(15, {.dtype = f32}), {5, 3}));
  CHECK_SAME(half, arange(7, {.dtype = bf16}) / 4);
  CHECK_SAME(count, tensor(12));
  CHECK(mesh_generator() == Generator{5, 0});
  CHECK(each == Generator{static_cast<std::uint64_t>(rank()), 3});
  CHECK(checkpoint.integer("position") == 1234);
  CHECK(checkpoint.real("best") == 0.1);
  CHECK(checkpoint.text("note") == "déjà vu");
  CHECK(checkpoint.text("bytes") == "\xFF\x01");
}

}  // namespace
}  // namespace tessera::test
