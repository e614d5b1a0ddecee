#include <cmath>
#include <limits>

#include "tests/support/tensors.h"

namespace tessera::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
const std::vector<double> kOrders = {2, 1, 0, 3, 0.5, 0.1, -1, -2.5, kInfinity, -kInfinity};

Tensor sharded(const Tensor& whole, int dim = 0) {
  return distribute(whole, {line_mesh(), {Shard(dim)}});
}

int collectives_if_split(int count) { return world_size() > 1 ? count : 0; }

using Reduction = std::function<Tensor(const Tensor&, std::int64_t dim)>;

std::vector<Reduction> differentiable_reductions() {
  std::vector<Reduction> reductions = {
      [](const Tensor& x, std::int64_t dim) { return prod(x, dim); },
      [](const Tensor& x, std::int64_t /*dim*/) { return prod(x, {.keepdim = true}); },
      [](const Tensor& x, std::int64_t dim) { return amax(x, dim, {.keepdim = true}); },
      [](const Tensor& x, std::int64_t dim) { return amin(x, dim); },
      [](const Tensor& x, std::int64_t /*dim*/) { return max(x); },
      [](const Tensor& x, std::int64_t /*dim*/) { return min(x); }};
  for (const double order : kOrders) {
    reductions.emplace_back(
        [=](const Tensor& x, std::int64_t dim) { return vector_norm(x, order, dim); });
    reductions.emplace_back(
        [=](const Tensor& x, std::int64_t /*dim*/) { return foreach_norm({x}, order)[0]; });
  }
  return reductions;
}

TEST_CASE("layout changes neither a reduction nor its gradient") {
  const int seed = GENERATE(range(0, 25));
  Arbitrary arbitrary(seed);
  const Mesh mesh = arbitrary.mesh();
  Shape shape = arbitrary.shape();
  for (std::int64_t& size : shape) size = std::clamp<std::int64_t>(size, 1, 5);
  const Layout layout = arbitrary.layout(mesh, shape);
  const int dim = arbitrary.integer(0, std::max(shape.rank() - 1, 0));
  // Small integers bring zeros and ties.
  const Tensor whole = arbitrary.small_integers(shape, f64);
  CAPTURE(seed, mesh, shape, layout, dim);

  CHECK_SAME(all(place(whole, layout), dim), all(whole, dim));
  CHECK_SAME(any(place(whole, layout) > 1), any(whole > 1));
  int index = 0;
  for (const Reduction& reduce : differentiable_reductions()) {
    CAPTURE(index++);
    const Tensor plain = whole.clone().requires_grad_();
    const Tensor placed = place(whole, layout).requires_grad_();
    const Tensor want = reduce(plain, dim);
    const Tensor got = reduce(placed, dim);
    CHECK_SAME(got, want, 1e-12);
    const Tensor weights = arbitrary.normal(want.shape(), f64);
    sum(want * weights).backward();
    sum(got * weights).backward();
    CHECK_SAME(placed.grad(), plain.grad(), 1e-12);
  }
}

TEST_CASE("gradients agree with finite differences") {
  Arbitrary arbitrary(1);
  const Tensor values = arbitrary.normal({3, 4}, f64);
  const Tensor direction = arbitrary.normal({3, 4}, f64);
  int index = 0;
  for (const Reduction& reduce : differentiable_reductions()) {
    CAPTURE(index++);
    const Tensor x = sharded(values, 1).requires_grad_();
    sum(reduce(x, 1)).backward();
    const Tensor rise =
        sum(reduce(values + direction * 1e-6, 1) - reduce(values - direction * 1e-6, 1));
    CHECK_SAME(sum(x.grad() * direction), rise / 2e-6, 1e-6);
  }
}

TEST_CASE("gradients at zeros and ties") {
  const auto gradient = [](const Tensor& values, const std::function<Tensor(const Tensor&)>& f) {
    const Tensor x = sharded(values).requires_grad_();
    f(x).backward();
    return x.grad();
  };
  const auto product = [](const Tensor& x) { return prod(x); };
  CHECK_SAME(gradient(tensor({2.F, 0.F, 3.F}), product), tensor({0.F, 6.F, 0.F}));
  CHECK_SAME(gradient(tensor({0.F, 2.F, 0.F}), product), zeros({3}));
  CHECK_SAME(gradient(tensor({5.F, 1.F, 5.F}), [](const Tensor& x) { return max(x); }),
             tensor({.5F, 0.F, .5F}));
  CHECK_SAME(
      gradient(tensor({5.F, 1.F, -5.F}), [](const Tensor& x) { return vector_norm(x, kInfinity); }),
      tensor({.5F, 0.F, -.5F}));
  for (const double order : kOrders) {
    CHECK_SAME(gradient(zeros({3}), [=](const Tensor& x) { return vector_norm(x, order); }),
               zeros({3}));
  }
}

TEST_CASE("norms of every order match their definition, at any scale") {
  const double order = GENERATE(from_range(kOrders));
  const DType dtype = GENERATE(f32, f64);
  const std::vector<double> values = {3, -4, 0.5, 12, -1};
  double want = order == 0 ? 5 : order > 0 ? 12 : 0.5;
  if (order != 0 && std::isfinite(order)) {
    double powers = 0;
    for (const double value : values) powers += std::pow(std::abs(value), order);
    want = std::pow(powers, 1 / order);
  }
  for (const int exponent : {0, dtype == f32 ? 90 : 900, dtype == f32 ? -120 : -1000}) {
    CAPTURE(order, dtype, exponent);
    const double scale = std::ldexp(1, exponent);
    const double got =
        vector_norm(sharded((tensor(values) * scale).to(dtype)), order).item<double>();
    CHECK(std::abs(got / (order == 0 ? want : want * scale) - 1) < (dtype == f32 ? 1e-6 : 1e-14));
  }
}

TEST_CASE("NaN and infinities cross ranks") {
  const Tensor with_nan = sharded(tensor({1.F, 2.F, 3.F, NAN}));
  CHECK(std::isnan(max(with_nan).item<float>()));
  CHECK(std::isnan(min(with_nan).item<float>()));
  CHECK(all(with_nan).item<bool>());
  for (const double order : kOrders) {
    CAPTURE(order);
    CHECK_SAME(vector_norm(with_nan, order), tensor(order == 0 ? 4.F : NAN));
    CHECK_SAME(vector_norm(sharded(tensor({2.F, -INFINITY})), order),
               tensor(order > 0 ? INFINITY : 2.F));
  }
}

TEST_CASE("empty shards take no part") {
  const Tensor x = sharded(tensor({-2.F}));
  CHECK(max(x).item<float>() == -2);
  CHECK(min(-x).item<float>() == 2);
  CHECK(prod(x).item<float>() == -2);
  CHECK(max(x.to(i8)).item<int>() == -2);
  CHECK(all(x).item<bool>());
  CHECK_FALSE(any(x > 0).item<bool>());
  for (const double order : kOrders)
    CHECK(vector_norm(x, order).item<float>() == (order == 0 ? 1 : 2));
}

TEST_CASE("each reduction keeps its own combiner") {
  CHECK_FALSE(all(sharded(tensor({true, true, true, false}))).item<bool>());
  CHECK(any(sharded(tensor({0, 0, 0, 256}))).item<bool>());

  const Tensor pending = sum(sharded(tensor({{3.F, 0.F}, {0.F, 4.F}})), 0);
  CHECK(max(pending).item<float>() == 4);
  CHECK(prod(pending).item<float>() == 12);
  CHECK(vector_norm(pending).item<float>() == 5);

  CHECK((vector_norm(sharded(tensor({3.F, 4.F}))) + 1).item<float>() == 6);
  CHECK(sum(vector_norm(sharded(tensor({{3.F, 4.F}, {12.F, 5.F}}), 1), 2, 1)).item<float>() == 18);
  for (const Mesh& mesh : all_meshes()) {
    if (mesh.ndim() != 2) continue;
    const Tensor x = distribute(tensor({{1.F, 5.F}, {4.F, 0.F}}), {mesh, {Shard(0), Shard(1)}});
    CHECK(max(sum(x, 1)).item<float>() == 6);
  }
}

TEST_CASE("parts of 16-bit results keep the accumulator's range") {
  CHECK_SAME(vector_norm(sharded(tensor({300.F, 400.F}).to(f16))), tensor(500.F).to(f16));
  CHECK_SAME(prod(sharded(tensor({512.F, 512.F, 0x1p-9F, 0x1p-9F}).to(f16))), tensor(1.F).to(f16));
  CHECK_SAME(vector_norm(sharded(tensor({6e4F, 6e4F}).to(f16)), 1, 0, {.dtype = f32}),
             tensor(12e4F));
}

TEST_CASE("a reduction of its own kind sends nothing until it is read") {
  const Tensor whole = Arbitrary(2).normal({5, 400}, f64);
  const Tensor x = sharded(whole, 1);
  const auto check_pending = [](const std::function<Tensor()>& reduce, const Tensor& want) {
    Tensor got;
    CHECK(traffic_of([&] { got = reduce(); }).collectives == 0);
    const CommStats read = traffic_of([&] { got.item<double>(); });
    CHECK(read.collectives == collectives_if_split(1));
    CHECK(read.bytes_received <= 8 * world_size());
    CHECK_SAME(got, want, 1e-12);
  };
  check_pending([&] { return max(amax(x, 1)); }, max(whole));
  check_pending([&] { return prod(prod(x / 9 + 1, 1)); }, prod(whole / 9 + 1));
  check_pending([&] { return any(any(x > 3, 1)); }, any(whole > 3));
  for (const double order : kOrders) {
    if (order == 0) continue;
    check_pending([&] { return vector_norm(vector_norm(x, order, 1), order); },
                  vector_norm(whole, order));
  }
  CHECK(vector_norm(vector_norm(x, 0, 1), 0).item<double>() == 5);
  CHECK_SAME(vector_norm(vector_norm(x, 2, 1), 1), sum(vector_norm(whole, 2, 1)), 1e-12);
}

TEST_CASE("a norm's gradient takes one collective") {
  const Tensor x = sharded(Arbitrary(3).normal({5, 400}), 1).requires_grad_();
  const Tensor norms = vector_norm(x, 3, 1);
  const Tensor seed = ones({5}, Layout::replicated(line_mesh()));
  CHECK(traffic_of([&] { norms.backward(seed); }).collectives == collectives_if_split(1));
}

TEST_CASE("foreach_norm resolves a list in one collective, and its gradient in none") {
  Arbitrary arbitrary(4);
  const Mesh mesh = arbitrary.mesh();
  std::vector<Tensor> wholes;
  std::vector<Tensor> placed;
  for (int i = 0; i < 148; ++i) {
    const Shape shape = i == 0 ? Shape{9} : arbitrary.shape();
    const Layout layout = i == 0 ? Layout(mesh, std::vector<Placement>(mesh.ndim(), Shard(0)))
                                 : arbitrary.layout(mesh, shape, false);
    wholes.push_back(arbitrary.normal(shape, i % 5 == 0 ? f64 : f32));
    placed.push_back(distribute(wholes.back(), layout).requires_grad_());
  }
  std::vector<Tensor> norms;
  CHECK(traffic_of([&] { norms = foreach_norm(placed); }).collectives == collectives_if_split(1));
  Tensor total = norms[0];
  for (std::size_t i = 0; i < norms.size(); ++i) {
    CHECK(norms[i].layout().is_replicated());
    CHECK_SAME(norms[i], vector_norm(wholes[i]), 1e-6);
    if (i > 0) total = total + norms[i];
  }
  CHECK(traffic_of([&] { total.backward(); }).collectives == 0);
  CHECK_SAME(placed[0].grad(), wholes[0] / vector_norm(wholes[0]), 1e-12);
}

TEST_CASE("reductions refuse what has no answer") {
  const Tensor nothing = sharded(zeros({3, 0}));
  CHECK_THROWS_WITH(amax(nothing, 1), Mentions("[3,0] is empty"));
  CHECK_THROWS_WITH(min(nothing), Mentions("is empty"));
  CHECK_THROWS_WITH(vector_norm(nothing, kInfinity), Mentions("order inf"));
  CHECK_THROWS_WITH(vector_norm(nothing, -1, 1), Mentions("order -1"));
  CHECK_THROWS_WITH(vector_norm(nothing, NAN), Mentions("NaN"));
  CHECK_THROWS_WITH(foreach_norm({tensor({1, 2})}), Mentions("foreach_norm") && Mentions("i64"));
  CHECK_THROWS_WITH(foreach_norm(std::vector<Tensor>()), Mentions("at least one tensor"));
  CHECK(amax(nothing, 0).shape() == Shape{0});
  CHECK_SAME(vector_norm(nothing, 3, 1), zeros({3}));
  CHECK_SAME(prod(nothing, 1), ones({3}));
}

}  // namespace
}  // namespace tessera::test
