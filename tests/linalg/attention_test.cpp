#include <cmath>

#include "tests/linalg/laws.h"

namespace tessera::test {
namespace {

// With all the scores at once. They are small, so no maximum is taken off.
Tensor plain_attention(const Inputs& in, bool is_causal) {
  const Tensor& q = in[0];
  const auto for_each_head = [&](const Tensor& x) {
    if (x.dim() < 3 || x.size(-3) == 1 || q.size(-3) == 1) return x;
    Shape shape = unsqueeze(x, -3).shape();
    shape[shape.rank() - 3] = q.size(-3) / x.size(-3);
    return flatten(expand(unsqueeze(x, -3), shape), -4, -3);
  };
  Tensor weights = exp(matmul(q, transpose(for_each_head(in[1]), -1, -2)) / std::sqrt(q.size(-1)));
  if (in.size() > 3) weights = weights * (in[3].dtype() == boolean ? in[3] : exp(in[3]));
  if (is_causal) weights = tril(weights);
  const Tensor sums = sum(weights, -1, {.keepdim = true});
  return matmul(weights / where(eq(sums, 0), 1, sums), for_each_head(in[2]));
}

void check_attention(Arbitrary& any, const Inputs& inputs, bool is_causal, bool is_grouped) {
  CAPTURE(is_causal);
  const DType dtype = inputs[0].dtype();
  check_any_layout(
      any, inputs,
      [&](const Inputs& in) {
        return scaled_dot_product_attention(in[0], in[1], in[2], in.size() > 3 ? in[3] : Tensor(),
                                            {.is_causal = is_causal, .enable_gqa = is_grouped});
      },
      [&](const Inputs& in) { return plain_attention(in, is_causal); },
      dtype == f64   ? 1e-12
      : dtype == f32 ? 2e-5
                     : 1e-2);
}

TEST_CASE("attention gives the plain answer with masks, groups and broadcasting") {
  const int seed = GENERATE(range(0, 150));
  CAPTURE(seed);
  Arbitrary any(seed);
  const DType dtype = std::array{f32, f64, f16}[seed % 3];
  const std::int64_t key_heads = any.integer(1, 3), heads = key_heads * any.integer(1, 3);
  const std::int64_t rows = any.integer(1, 6), keys = any.integer(1, 6), size = any.integer(1, 5);
  const Shape batch = std::array{Shape{}, Shape{3}, Shape{2, 2}}[any.integer(0, 2)];
  const auto shaped = [&](std::initializer_list<std::int64_t> last, bool broadcasts) {
    Shape shape(batch.begin() + (broadcasts ? any.integer(0, batch.rank()) : 0), batch.end());
    shape.append(last.begin(), last.end());
    return shape;
  };
  Inputs inputs = {any.normal(shaped({heads, rows, size}, true), dtype),
                   any.normal(shaped({key_heads, keys, size}, false), dtype),
                   any.normal(shaped({any.one_in(6) ? 1 : key_heads, keys, 3}, true), dtype)};
  if (any.one_in(2)) {
    Shape shape = shaped({heads, rows, keys}, true);
    for (std::int64_t& extent : shape) extent = any.one_in(3) ? 1 : extent;
    const Tensor mask = any.normal(shape, dtype);
    inputs.push_back(any.one_in(2) ? gt(mask, 0) : mask);
  }
  check_attention(any, inputs, any.one_in(2), key_heads > 1 || any.one_in(2));
}

TEST_CASE("attention carries its sums across blocks, and past masked ones") {
  const int seed = GENERATE(range(0, 6));
  CAPTURE(seed);
  Arbitrary any(seed);
  const DType dtype = seed % 2 == 0 ? f32 : f64;
  const std::int64_t rows = seed < 2 ? 290 : 101, keys = seed < 2 ? 300 : 777;
  Inputs inputs = {any.normal({2, rows, 20}, dtype), any.normal({1, keys, 20}, dtype),
                   any.normal({1, keys, 70}, dtype)};
  // A band, which leaves the first rows nothing.
  const Tensor distance = arange(keys) - unsqueeze(arange(rows), 1) * 9;
  const Tensor band = logical_and(lt(distance, -50), gt(distance, -400));
  if (seed >= 2) inputs.push_back(seed < 4 ? band : log(band.to(dtype)));
  if (seed < 4) return check_attention(any, inputs, seed < 2, true);
  CHECK_SAME(scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], inputs[3]),
             plain_attention(inputs, false), 2e-5);
}

TEST_CASE("the gradient of a few long heads adds up over its parts") {
  const std::int64_t heads = GENERATE(1, 4);
  Arbitrary any(static_cast<int>(heads));
  const Inputs inputs = {any.normal({heads, 1900 / heads + 1, 8}), any.normal({1, 270, 8}),
                         any.normal({1, 270, 5})};
  check_attention(any, inputs, heads == 4, true);
}

TEST_CASE("scores too large for exp pick the best key") {
  const Tensor keys = tensor({{1e3F}, {3e3F}, {-2e3F}});
  CHECK_SAME(scaled_dot_product_attention(tensor({{1.0F}, {-1.0F}}), keys, keys),
             tensor({{3e3F}, {-2e3F}}));
}

TEST_CASE("attention to no keys gives zeros") {
  CHECK_SAME(scaled_dot_product_attention(ones({2, 3}), ones({0, 3}), ones({0, 4})), zeros({2, 4}));
}

TEST_CASE("heads split off by views attend and merge again with no movement") {
  for (const Mesh& mesh : all_meshes()) {
    const Layout layout =
        mesh.ndim() == 1 ? Layout(mesh, {Shard(2)}) : Layout(mesh, {Shard(0), Shard(2)});
    Inputs heads;
    for (int i = 0; i < 3; ++i)
      heads.push_back(randn({3, 6, 5, 8}, layout, {.requires_grad = true}));
    const CommStats traffic = traffic_of([&] {
      const Tensor mixed = transpose(
          scaled_dot_product_attention(transpose(heads[0], 1, 2), transpose(heads[1], 1, 2),
                                       transpose(heads[2], 1, 2), {.is_causal = true}),
          1, 2);
      CHECK(mixed.is_contiguous());
      const Tensor merged = reshape(mixed, {3, 6, 40});
      merged.backward(ones_like(merged));
    });
    CHECK(traffic.collectives == 0);
  }
}

TEST_CASE("query rows, and query heads within a group, split with no movement") {
  const Mesh mesh = line_mesh();
  const Tensor keys = randn({2, 7, 4}, Layout::replicated(mesh));
  for (const int dim : {0, 1}) {
    const Tensor query = randn({6, 7, 4}, {mesh, {Shard(dim)}});
    const auto attend = [&] {
      scaled_dot_product_attention(query, keys, keys, {.is_causal = true, .enable_gqa = true});
    };
    CHECK(traffic_of(attend).collectives == 0);
  }
}

TEST_CASE("attention never holds all the scores") {
  const Tensor x = randn({1, 2048, 8}, {.requires_grad = true});
  const auto both_passes = [&] { sum(scaled_dot_product_attention(x, x, x)).backward(); };
  CHECK(peak_of(both_passes) < 2048 * 2048);
}

TEST_CASE("attention's bits do not depend on the number of threads") {
  const std::int64_t rows = GENERATE(200, 910);
  const Tensor x = Arbitrary(1).normal({3, rows, 16}).requires_grad_();
  check_any_thread_count([&]() -> Inputs {
    const Tensor y = scaled_dot_product_attention(x, x, x, {.is_causal = true});
    return {y, grad({sum(y * y)}, {x})[0]};
  });
}

TEST_CASE("attention refuses heads and masks that do not fit") {
  const Tensor query = ones({4, 2, 3}), keys = ones({2, 5, 3});
  CHECK_THROWS_WITH(scaled_dot_product_attention(query, keys, keys), Mentions("enable_gqa"));
  CHECK_THROWS_WITH(scaled_dot_product_attention(query, query, query, ones({3, 2})),
                    Mentions("does not broadcast to the scores"));
}

}  // namespace
}  // namespace tessera::test
