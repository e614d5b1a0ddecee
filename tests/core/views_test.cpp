#include "tests/support/tensors.h"

using namespace tessera;
using namespace tessera::test;

TEST_CASE("views that keep each part a box send nothing and share memory") {
  for (const Mesh& mesh : all_meshes()) {
    const Layout rows(mesh, std::vector<Placement>(mesh.ndim(), Shard(0)));
    const Tensor x = distribute(reshape(arange(6), {3, 2}), rows);
    const CommStats sent = traffic_of([&] {
      narrow(flatten(x), 0, 1, 2).zero_();
      add_(slice(transpose(x, 0, 1), 1, 0, std::nullopt, 2), 10);
      neg_(select(unsqueeze(chunk(x, 3)[2], 0), 2, 1));
    });
    CHECK(sent.collectives == 0);
    CHECK_SAME(x, tensor({{10, 10}, {0, 3}, {14, -15}}));
  }
}

TEST_CASE("a reshape nests the axes of merged dimensions where each part stays a box") {
  for (const Mesh& mesh : all_meshes()) {
    if (mesh.ndim() != 2) continue;
    for (const char* placements : {"S0,S1", "S1,S0"}) {
      const Tensor whole = reshape(arange(30.0), {2, 5, 3});
      const Tensor x = distribute(whole, parse_layout(mesh, placements));
      Tensor rows;
      CHECK(traffic_of([&] {
              rows = neg_(flatten(x, 0, 1));
              CHECK(reshape(rows, x.shape()).layout() == x.layout());
              mul_(flatten(narrow(x, 0, 1, 1)), 2);
            }).collectives == 0);
      const Tensor want = -whole * reshape(tensor({1.0F, 2.0F}), {2, 1, 1});
      CHECK_SAME(x, want);
      CHECK_SAME(rows, flatten(want, 0, 1));
    }
  }
}

TEST_CASE("whole heads stay where they are") {
  const Mesh mesh = line_mesh();
  std::vector<std::int64_t> cuts(mesh.size() + 1);
  for (int i = 0; i <= mesh.size(); ++i) cuts[i] = 5 * i / mesh.size() * 3;
  const Tensor x = ones({2, 15}, Layout(mesh, {Shard(1)}).with_cuts(1, cuts));
  CHECK(traffic_of([&] {
          CHECK(flatten(reshape(x, {2, 5, 3}), 1).layout() == x.layout());
        }).collectives == 0);
}

TEST_CASE("a view that had to move follows its base and refuses writes") {
  if (world_size() == 1) return;
  const Tensor x = zeros({4, 4}, {line_mesh(), {Shard(1)}});
  const Tensor flat = flatten(x);
  x.fill_(2);
  CHECK_SAME(flat, full({16}, 2.0));
  CHECK_THROWS_WITH(flat.fill_(1), Mentions("is a copy"));
  CHECK_THROWS_WITH(narrow(flat.detach(), 0, 0, 1).fill_(1), Mentions("is a copy"));
  CHECK_THROWS_WITH(to_local(flat).fill_(1), Mentions("is a copy"));
  CHECK_THROWS_WITH(select(x, 1, 0).fill_(1), Mentions("is a copy"));
  CHECK_SAME(flat.clone().fill_(1), ones({16}));
}

TEST_CASE("writes that could not hold are refused") {
  const Tensor x = zeros({4, 3}, {line_mesh(), {Shard(0)}});
  CHECK_THROWS_WITH(flatten(transpose(x, 0, 1)).fill_(1), Mentions("is a copy"));
  CHECK_THROWS_WITH(expand(x, {2, 4, 3}).fill_(1), Mentions("share memory"));
  CHECK_THROWS_WITH(add_(x, ones({2, 4, 3})), Mentions("shape [2,4,3]"));
  CHECK_THROWS_WITH(mul_(x.to(i32), 0.5), Mentions("the result is f32"));
  CHECK_SAME(x, zeros({4, 3}));
}

TEST_CASE("a write that overlaps its input reads the old values") {
  const Tensor x = distribute(reshape(arange(9), {3, 3}), {line_mesh(), {Shard(0)}});
  add_(x, transpose(x, 0, 1));
  narrow(x, 1, 1, 2).copy_(narrow(x, 1, 0, 2));
  CHECK_SAME(x, tensor({{0, 0, 4}, {4, 4, 8}, {8, 8, 12}}));
}

TEST_CASE("a shape changes in place for every handle, but not for earlier views") {
  const Tensor w =
      distribute(tensor({{1.0F, 2.0F, 3.0F}, {4.0F, 5.0F, 6.0F}}), {line_mesh(), {Shard(0)}})
          .requires_grad_();
  const Tensor x = w.clone();
  const Tensor handle = x;  // NOLINT(performance-unnecessary-copy-initialization)
  const Tensor first_row = narrow(x, 0, 0, 1);
  unsqueeze_(transpose_(x, 0, 1), 0);
  CHECK(handle.shape() == Shape{1, 3, 2});
  mul_(first_row, 10);
  CHECK_SAME(squeeze_(handle), tensor({{10.0F, 4.0F}, {20.0F, 5.0F}, {30.0F, 6.0F}}));
  sum(x * tensor({1.0F, 2.0F})).backward();
  CHECK_SAME(w.grad(), tensor({{10.0F, 10.0F, 10.0F}, {2.0F, 2.0F, 2.0F}}));
  CHECK_THROWS_WITH(transpose_(w, 0, 1), Mentions("parameter"));
}

TEST_CASE("`out` keeps its layout and dtype") {
  const Mesh mesh = line_mesh();
  const Tensor y = empty({3}, {mesh, {Replicate()}}, {.dtype = f64});
  sum(ones({2, 3}, {mesh, {Shard(0)}}), 0, {.out = y});
  CHECK(y.layout().is_replicated());
  CHECK_SAME(y, tensor({2.0, 2.0, 2.0}));
}
