#include <tessera/extend/spec.h>

#include <random>

#include "tests/support/catch.h"

using namespace tessera;
using test::Mentions;
using Cuts = std::vector<std::int64_t>;

namespace {

Mesh mesh_of(std::string_view text) { return Mesh::imagined(parse_axes(text)); }

}  // namespace

TEST_CASE("ranks fill a mesh last axis fastest") {
  const Mesh mesh = mesh_of("dp=2,tp=3");
  CHECK(mesh.coordinates_of(4) == Dims{1, 1});
  CHECK(mesh.rank_at({1, 2}) == 5);
  CHECK(mesh.sub({"dp"}).ranks() == std::vector{0, 3});
  CHECK(mesh.sub({"tp", "dp"}).ranks() == std::vector{0, 3, 1, 4, 2, 5});
  CHECK_THROWS_WITH(mesh.size("pt"), Mentions("no axis 'pt'"));
  CHECK_THROWS_WITH(Mesh({{"dp", 2}}), Mentions("needs 2 ranks, but the job has 1"));
  CHECK_THROWS_WITH(Mesh::imagined({{"a", 2}}, {.ranks = {1, 1}}), Mentions("rank 1 twice"));
}

TEST_CASE("default cuts are torch.chunk's, axis by axis") {
  CHECK(Layout(mesh_of("4"), {Shard(0)}).cuts({5}, 0) == Cuts{0, 2, 4, 5, 5});
  CHECK(Layout(mesh_of("2x2"), {Shard(0), Shard(0)}).cuts({5}, 0) == Cuts{0, 2, 3, 4, 5});
}

TEST_CASE("the boxes of a dimension's pieces follow its cuts") {
  std::mt19937 random(GENERATE(range(0, 40)));
  const Mesh mesh = mesh_of("2x3");
  const Shape shape = {static_cast<std::int64_t>(random() % 14)};
  const bool is_swapped = random() % 2 == 0;
  Layout layout(mesh, {Shard(0), Shard(0)});
  if (is_swapped) layout = layout.with_order(0, {1, 0});
  if (random() % 2 == 0)
    layout = layout.with_cuts(0, {0, 0, 0, shape[0] / 3, shape[0], shape[0], shape[0]});
  const Cuts cuts = layout.cuts(shape, 0);
  for (const int rank : mesh.ranks()) {
    const int piece = is_swapped ? rank % 3 * 2 + rank / 3 : rank;
    CHECK(layout.box(shape, rank) == Box{{cuts[piece]}, {cuts[piece + 1] - cuts[piece]}});
  }
}

TEST_CASE("placements may be given by axis name") {
  const Mesh mesh = mesh_of("dp=2,tp=2");
  CHECK(Layout(mesh, {{"tp", Shard(1)}}) == Layout(mesh, {Replicate(), Shard(1)}));
  CHECK_THROWS_WITH(Layout(mesh, {Shard(0)}), Mentions("one placement for each"));
  CHECK_THROWS_WITH(Layout(mesh, {Partial(), Partial(Reduce::max)}), Mentions("their order"));
}

TEST_CASE("the notation prints what it parsed") {
  const std::string text =
      GENERATE("f32[512,50304]:S0,S1", "bool[]:R,P(any)", "bf16[4]:N(-inf),N(-inf)", "i8[3,0]:P,S1",
               "f64[9]:S0@1[0:1:2:3:9],S0@0", "f16[7,2]:S0[0:6:7],N(0.5)");
  CHECK(to_string(*parse_spec(mesh_of("2x2"), text)) == text);
  const std::string mesh = GENERATE("4", "2x4", "dp=2,tp=4");
  CHECK(to_string(mesh_of(mesh)) == mesh);
}

TEST_CASE("equal layouts are equal however they were written") {
  const Mesh mesh = mesh_of("2");
  CHECK(same_spec(parse_spec(mesh, " f32[3, 5] : S-1[0:3:5]"), parse_spec(mesh, "f32[3,5]:S1")));
}

TEST_CASE("a mistake in the notation is answered with its place and a remedy") {
  const Mesh mesh = mesh_of("2");
  CHECK_THROWS_WITH(parse_spec(mesh, "f32[4]:P(mx)"),
                    "bad tensor: unknown combiner 'mx'; did you mean 'max'?\n"
                    "  f32[4]:P(mx)\n"
                    "           ^");
  CHECK_THROWS_WITH(parse_spec(mesh, "fp32[4]"), Mentions("did you mean 'f32'?"));
  CHECK_THROWS_WITH(parse_spec(mesh, "f32[4]:s0"), Mentions("did you mean 'S'?"));
  CHECK_THROWS_WITH(parse_spec(mesh, "f32[4]:S1"), Mentions("no dimension 1"));
  CHECK_THROWS_WITH(parse_spec(mesh, "f32[4]:S0[0:1:5]"), Mentions("end at 5"));
  CHECK_THROWS_WITH(parse_spec(mesh, "f32[4294967296,4294967296]"), Mentions("2^56"));
  CHECK_THROWS_WITH(parse_axes("dp=0"), Mentions("at least 1"));
  CHECK_THROWS_WITH(parse_axes("2,2"), Mentions("2x4"));
}

TEST_CASE("dtypes promote as in PyTorch") {
  CHECK(promote(f16, bf16) == f32);
  CHECK(promote(u8, i8) == i16);
  CHECK(promote(i64, f16) == f16);
  CHECK(promote(boolean, u8) == u8);
}
