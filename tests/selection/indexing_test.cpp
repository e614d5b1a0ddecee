#include "tests/support/layouts.h"

namespace tessera::test {
namespace {

Tensor indices_below(Arbitrary& any, std::int64_t bound, const Shape& shape) {
  std::vector<std::int64_t> values(shape.numel());
  for (std::int64_t& value : values) value = any.integer(0, static_cast<int>(bound) - 1);
  return tensor(values, shape).to(any.one_in(3) ? i32 : i64);
}

TEST_CASE("lookups pick and add what their indices name") {
  const Tensor table = tensor({{1.0F, 2.0F}, {3.0F, 4.0F}, {5.0F, 6.0F}}).requires_grad_();
  const Tensor rows = embedding(tensor({2, 0, 2}), table, {.padding_idx = -3});
  CHECK_SAME(rows, tensor({{5.0F, 6.0F}, {1.0F, 2.0F}, {5.0F, 6.0F}}));
  sum(rows).backward();
  CHECK_SAME(table.grad(), tensor({{0.0F, 0.0F}, {0.0F, 0.0F}, {2.0F, 2.0F}}));

  CHECK_SAME(index_select(table, -1, tensor({1})), tensor({{2.0F}, {4.0F}, {6.0F}}));
  CHECK_SAME(gather(table, 0, tensor({{2, 0}})), tensor({{5.0F, 2.0F}}));

  const Tensor sums = ones({3}, {line_mesh(), {Shard(0)}});
  scatter_add_(sums, 0, tensor({2, 0, 2}), tensor({10.0F, 20.0F, 30.0F, 99.0F}));
  CHECK_SAME(sums, tensor({21.0F, 1.0F, 41.0F}));
}

TEST_CASE("scatter_add passes gradients to its input and to the terms that it used") {
  const Tensor input = zeros({3}, {.requires_grad = true});
  const Tensor src = ones({3}, {.requires_grad = true});
  scatter_add(input, 0, tensor({2, 0}), src).backward(tensor({1.0F, 2.0F, 3.0F}));
  CHECK_SAME(input.grad(), tensor({1.0F, 2.0F, 3.0F}));
  CHECK_SAME(src.grad(), tensor({3.0F, 1.0F, 0.0F}));
}

TEST_CASE("layout never changes a lookup") {
  for (int seed = 0; seed < 120; ++seed) {
    CAPTURE(seed);
    Arbitrary any(seed);
    const DType dtype = std::array{f32, f64, bf16, i16, boolean}[seed % 5];
    Shape shape = any.shape();
    if (shape.empty()) shape.push_back(any.integer(1, 40));
    const int dim = any.integer(0, shape.rank() - 1);
    shape[dim] += 1;
    Shape picked = shape;
    for (std::int64_t& size : picked) size -= any.one_in(3) ? any.integer(0, int(size)) : 0;
    picked[dim] = any.integer(0, 9);
    const Tensor table = any.small_integers(shape).to(dtype);
    const Tensor index = indices_below(any, shape[dim], picked);

    check_layout_is_invisible(any, {table, index}, [&](const TensorList& in) -> TensorList {
      return {gather(in[0], dim, in[1])};
    });
    check_layout_is_invisible(any, {table, index, any.small_integers(picked).to(dtype)},
                              [&](const TensorList& in) -> TensorList {
                                return {scatter_add(in[0], dim, in[1], in[2])};
                              });
    check_layout_is_invisible(
        any, {table, indices_below(any, shape[dim], {picked[dim]})},
        [&](const TensorList& in) -> TensorList { return {index_select(in[0], dim, in[1])}; });
    const Tensor weight = any.small_integers({9, any.integer(0, 40)}).to(dtype);
    check_layout_is_invisible(any, {indices_below(any, 9, any.shape()), weight},
                              [&](const TensorList& in) -> TensorList {
                                return {embedding(in[0], in[1], {.padding_idx = seed % 9})};
                              });
  }
}

TEST_CASE("a table that is sharded by rows never moves") {
  const Mesh mesh = line_mesh();
  const Tensor weight = randn({4001, 32}, {mesh, {Shard(0)}}, {.requires_grad = true});
  const Tensor tokens = randint(0, 4001, {4, 8}, Layout::replicated(mesh));
  const Tensor seed = ones({4, 8, 32}, Layout::replicated(mesh));
  const std::int64_t shard_bytes = (4001 / world_size() + 1) * 32 * size_of(f32);

  Tensor rows;
  CHECK(traffic_of([&] { rows = embedding(tokens, weight); }).collectives == 0);
  if (world_size() > 1) CHECK(rows.layout() == Layout(mesh, {Partial()}));
  const std::int64_t memory =
      extra_memory_of([&] { CHECK(traffic_of([&] { rows.backward(seed); }).collectives == 0); });
  CHECK(memory < shard_bytes * 5 / 4);
  CHECK(weight.grad().layout() == weight.layout());
}

TEST_CASE("an index that no shard owns is an error, not zeros") {
  const Tensor table = ones({4, 2}, {line_mesh(), {Shard(0)}});
  CHECK_THROWS_WITH(embedding(tensor({7}), table).to_vector<float>(),
                    Mentions("7 is out of range"));
  CHECK_THROWS_WITH(index_select(table, 1, tensor({-1})).to_vector<float>(),
                    Mentions("-1 is out of range"));
  const Tensor index = distribute(tensor({{0}, {1}, {0}, {2}}), table.layout());
  CHECK_THROWS_WITH(gather(table, 1, index).to_vector<float>(), Mentions("less than 2"));
  CHECK_SAME(embedding(tensor({3}), table), ones({1, 2}));
}

TEST_CASE("lookups name what does not fit") {
  const Tensor table = ones({4, 2});
  CHECK_THROWS_WITH(embedding(ones({1}), table), Mentions("i64 or i32 indices, got f32"));
  CHECK_THROWS_WITH(embedding(tensor({1}), table, {.padding_idx = 4}), Mentions("padding_idx 4"));
  CHECK_THROWS_WITH(gather(table, 0, tensor({{0, 0, 0}})), Mentions("[1,3] and [4,2]"));
  CHECK_THROWS_WITH(scatter_add(table, 0, tensor({{0, 0}}), ones({1, 1})), Mentions("'src'"));
}

}  // namespace
}  // namespace tessera::test
