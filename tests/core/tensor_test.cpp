#include <cmath>

#include "tests/support/tensors.h"

using namespace tessera;
using namespace tessera::test;

TEST_CASE("redistribution preserves the global value") {
  const int seed = GENERATE(range(0, 100));
  Arbitrary any(seed);
  const Mesh mesh = any.mesh();
  const Tensor whole = any.small_integers(any.shape(), kDTypes[any.integer(0, 7)]);
  const Layout from = any.layout(mesh, whole.shape());
  const Layout to = any.layout(any.one_in(3) ? any.mesh() : mesh, whole.shape());
  CAPTURE(seed, mesh, whole.shape(), from, to);
  const Tensor moved = redistribute(place(whole, from), to);
  CHECK(moved.layout() == to);
  CHECK_SAME(full_tensor(moved), whole);
}

TEST_CASE("factories give the one-rank values under any layout") {
  const int seed = GENERATE(range(0, 30));
  Arbitrary any(seed);
  const Shape shape = any.shape();
  const Mesh mesh = any.mesh();
  const Layout layout = any.layout(mesh, shape);
  CAPTURE(seed, mesh, shape, layout);
  manual_seed(seed);
  CHECK_SAME(rand(shape, layout), rand(shape));
  CHECK_SAME(randn(shape, layout, {.dtype = bf16}), randn(shape, {.dtype = bf16}));
  CHECK_SAME(randint(-5, 9, shape, layout), randint(-5, 9, shape));
  CHECK_SAME(randint(9, shape, layout), randint(9, shape));
  CHECK_SAME(dropout(ones(shape, layout)), dropout(ones(shape)));
  CHECK_SAME(full(shape, 7, layout), full(shape, 7));
  CHECK_SAME(arange(2, 9, 3, any.layout(mesh, {3})), tensor({2, 5, 8}));
  CHECK_SAME(eye(2, any.layout(mesh, {2, 2})), tensor({{1.0F, 0.0F}, {0.0F, 1.0F}}));
}

TEST_CASE("random numbers have their distributions") {
  manual_seed(1);
  const Layout layout(line_mesh(), {Shard(0)});
  const Shape shape = {100000};
  const Tensor normal = randn(shape, layout);
  CHECK(std::abs(mean(normal).item<double>()) < 0.02);
  CHECK(std::abs(mean(normal * normal).item<double>() - 1) < 0.02);
  CHECK(std::abs(mean(normal * randn(shape, layout)).item<double>()) < 0.02);
  CHECK(std::abs(mean(rand(shape, layout)).item<double>() - 0.5) < 0.01);
  CHECK(sum(rand(shape, layout, {.dtype = bf16}) >= 1).item<int>() == 0);
  const Tensor dropped = dropout(ones(shape, layout), {.p = 0.25});
  CHECK(std::abs(mean(dropped).item<double>() - 1) < 0.01);
  CHECK(std::abs(sum(dropped == 0).item<int>() - 25000) < 700);
}

TEST_CASE("plain draws leave the mesh's generator alone, and a saved one repeats") {
  manual_seed(3);
  const Layout layout(line_mesh(), {Shard(0)});
  Generator saved = mesh_generator();
  if (rank() == 0) rand({4});
  CHECK_SAME(rand({5}, layout), rand({5}, layout, {.generator = &saved}));
}

TEST_CASE("one rank can give or get the whole tensor") {
  const Layout layout(line_mesh(), {Shard(1)});
  const int last = world_size() - 1;
  const Tensor whole = tensor({{1, 2, 3}, {4, 5, 6}});
  const Tensor sharded = distribute(rank() == last ? whole : Tensor(), layout, {.from_rank = last});
  const Tensor gathered = full_tensor(sharded, {.to_rank = 0});
  CHECK(gathered.defined() == (rank() == 0));
  if (gathered.defined()) CHECK_SAME(gathered, whole);
}

TEST_CASE("ragged parts make one tensor that shares their memory") {
  const Mesh mesh = line_mesh();
  const int start = rank() * (rank() + 1) / 2;
  const Tensor part = arange(start, start + rank() + 1);
  const Tensor whole = from_local(part, {mesh, {Shard(0)}});
  CHECK(whole.local_offsets() == Dims{start});
  part.copy_(part * 2);
  CHECK_SAME(whole, arange(world_size() * (world_size() + 1) / 2) * 2);
  to_local(whole).zero_();
  CHECK(sum(part).item<int>() == 0);
}

TEST_CASE("what differs between ranks cannot pass for a replica") {
  const Mesh mesh = line_mesh();
  const Tensor sharded = ones({world_size()}, {mesh, {Shard(0)}});
  CHECK_THROWS_WITH(sharded + to_local(sharded) * 2, Mentions("from_local"));
  if (world_size() == 1) return;
  CHECK_THROWS_WITH(from_local(tensor({rank()}), {mesh, {Replicate()}}),
                    Mentions("hold different values"));
  CHECK_THROWS_WITH(from_local(ones({2, rank() + 1}), {mesh, {Shard(0)}}), Mentions("has shape"));
}

TEST_CASE("ranks outside a mesh run its ops and hold nothing") {
  const Mesh first({{"x", 1}}, {.ranks = {0}});
  const Tensor x = sum(transpose(ones({2, 3}, {first, {Shard(0)}}), 0, 1) * 2, 0);
  CHECK_SAME(redistribute(x, Layout::replicated(line_mesh())), tensor({6.0F, 6.0F}));
  if (rank() != 0) CHECK_THROWS_WITH(x.to_vector<float>(), Mentions("not a member"));
}

TEST_CASE("errors name the op, the values and the line") {
  const Tensor x = ones({2, 3}, {line_mesh(), {Shard(0)}});
  const std::string line = fmt::format("(tensor_test.cpp:{} in block/mlp)", __LINE__ + 3);
  const Scope block("block");
  const Scope mlp("mlp");
  CHECK_THROWS_WITH(x + ones({4}), Mentions("add: shapes [2,3] and [4]") && Mentions(line));
  CHECK_THROWS_WITH(x + ones({3}, Layout::replicated(Mesh({{"y", world_size()}}))),
                    Mentions("different meshes"));
  CHECK_THROWS_WITH(x.item<float>(), Mentions("one element"));
  CHECK_THROWS_WITH(exp(Tensor()), Mentions("undefined"));
}

TEST_CASE("tensors print with their layout, and large ones by their edges") {
  const Layout rows(line_mesh(), {Shard(0)});
  CHECK(to_string(distribute(tensor({{1.5F, -2.0F}, {3.0F, 4.0F}}), rows)) ==
        "f32[2,2]:S0\n[[ 1.5000, -2.0000],\n [ 3.0000,  4.0000]]");
  const Tensor large = arange(100000, rows);
  std::string text;
  CHECK(traffic_of([&] { text = to_string(large); }).bytes_received < 1000);
  CHECK(text == "i64[100000]:S0 [    0,     1,     2, ..., 99997, 99998, 99999]");
}

TEST_CASE("a steady loop asks the system for no memory") {
  const Tensor x = ones({300, 300}, {line_mesh(), {Shard(0)}}, {.requires_grad = true});
  const auto step = [&] { sum(tanh(x) * x).backward(); };
  for (int i = 0; i < 3; ++i) step();
  const MemoryStats before = memory_stats(x.device());
  for (int i = 0; i < 20; ++i) step();
  CHECK(memory_stats(x.device()).system_allocations == before.system_allocations);
  CHECK(memory_stats(x.device()).in_use == before.in_use);
}

TEST_CASE("options may follow the last argument that is given") {
  const Tensor x = tensor({{1.0F, 5.0F, 2.0F}, {4.0F, 0.0F, 3.0F}});
  const Tensor target = tensor({0, 2});
  const Tensor scale = tensor({1.0F, 2.0F, 3.0F});
  CHECK_SAME(cross_entropy(x, target, {.ignore_index = 0}),
             cross_entropy(x, target, {}, {.ignore_index = 0}));
  CHECK_SAME(nll_loss(x, target, {.reduction = "sum"}), tensor(-4.0F));
  CHECK_SAME(layer_norm(x, {3}, scale, {.eps = 1}), layer_norm(x, {3}, {.eps = 1}) * scale, 1e-6);
  CHECK_SAME(layer_norm(x, {3}, {}), layer_norm(x, {3}));
  CHECK_SAME(batch_norm(x, {.training = true, .eps = 1e-12}), sign(x - mean(x, 0)), 1e-6);
  CHECK(conv2d(ones({1, 4, 4}), ones({1, 1, 2, 2}), {.stride = 2}).shape() == Shape{1, 2, 2});
  CHECK_SAME(vector_norm(x, 1, {.keepdim = true}), tensor({{15.0F}}));
  CHECK_SAME(vector_norm(x, 1, {0}), tensor({5.0F, 5.0F, 5.0F}));
  CHECK_SAME(clamp(scale, {}, 2), tensor({1.0F, 2.0F, 2.0F}));
  CHECK_SAME(arange(1, 4, {.dtype = f32}), scale);
  const Tensor out = zeros({});
  max(x, {.out = out});
  CHECK(out.item<float>() == 5);
}

TEST_CASE("uneven and empty shards keep their values") {
  CHECK(distribute(tensor({7}), {line_mesh(), {Shard(0)}}).item<int>() == 7);
  for (const Mesh& mesh : all_meshes()) {
    if (mesh.ndim() != 2) continue;
    const Tensor nested = arange(5, {mesh, {Shard(0), Shard(0)}});
    CHECK_SAME(redistribute(nested, {mesh, {Replicate(), Shard(0)}}), tensor({0, 1, 2, 3, 4}));
  }
}
