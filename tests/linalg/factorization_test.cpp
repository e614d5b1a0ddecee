#include <cmath>

#include "src/dispatch/plan.h"
#include "tests/linalg/laws.h"

namespace tessera::test {
namespace {

Tensor transposed(const Tensor& x) { return transpose(x, -1, -2); }

void check_orthonormal_columns(const Tensor& q, double tolerance) {
  const Tensor gram = matmul(transposed(q), q);
  CHECK_SAME(gram, expand(eye(q.size(-1), {.dtype = q.dtype()}), gram.shape()), tolerance);
}

void check_factors(const Tensor& a, bool is_full, double tolerance) {
  const std::int64_t k = std::min(a.size(-1), a.size(-2));
  const auto [u, s, vh] = svd(a, {.full_matrices = is_full});
  check_orthonormal_columns(u, tolerance);
  check_orthonormal_columns(transposed(vh), tolerance);
  CHECK_SAME(matmul(narrow(u, -1, 0, k) * unsqueeze(s, -2), narrow(vh, -2, 0, k)), a, tolerance);
  CHECK_SAME(svdvals(a), s, tolerance);

  const auto [q, r] = qr(a, {.mode = is_full ? "complete" : "reduced"});
  check_orthonormal_columns(q, tolerance);
  CHECK_SAME(triu(r), r);
  CHECK_SAME(matmul(q, r), a, tolerance);
}

Shape any_matrices(Arbitrary& any, int least) {
  Shape shape = {any.integer(least, 5), any.integer(least, any.one_in(2) ? 5 : 40)};
  if (any.one_in(2)) std::swap(shape[0], shape[1]);
  if (any.one_in(3)) shape.insert(shape.begin(), any.integer(least, 3));
  return shape;
}

Tensor split_long_side(Arbitrary& any, const Tensor& whole) {
  const Mesh mesh = any.mesh();
  const int dim = whole.dim() - (whole.size(-2) >= whole.size(-1) ? 2 : 1);
  Layout layout = any.layout(mesh, whole.shape(), false);
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    if (layout.placements()[axis] != Shard(dim) && !any.one_in(4)) {
      layout = layout.with(axis, Shard(dim));
    }
  }
  return distribute(whole, layout);
}

// Makes ranks factor their own parts, which for small matrices the cost model would not.
PlanChooser prefer_summaries() {
  return PlanChooser([](Rule& rule) {
    const std::vector<Candidate> all = rank_candidates(rule);
    const auto found = std::find_if(all.begin(), all.end(), [](const Candidate& candidate) {
      return candidate.merge_axes[0] != 0;
    });
    return found != all.end() ? *found : all[0];
  });
}

TEST_CASE("factors rebuild the matrix, whatever its shape, rank and layout") {
  const int seed = GENERATE(range(0, 60));
  Arbitrary any(seed);
  Tensor whole = any.normal(any_matrices(any, 0), seed % 2 == 0 ? f32 : f64);
  if (seed % 5 == 0) whole = sum(whole, -1, {.keepdim = true}) * ones_like(whole) * (seed % 3) / 8;
  const Tensor a = split_long_side(any, whole);
  CAPTURE(seed, a.shape(), a.layout());
  const PlanChooser chooser = prefer_summaries();
  check_factors(a, any.one_in(4), seed % 2 == 0 ? 1e-5 : 1e-13);
}

TEST_CASE("matrices of many columns or many rows factor as well") {
  Arbitrary any(1);
  check_factors(any.normal({333, 75}, f64), false, 1e-12);
  check_factors(any.normal({2, 41, 50}), true, 5e-5);
  const Tensor a = any.normal({2, 4111, 40}, f64);
  check_factors(a, false, 1e-12);
  check_factors(distribute(transposed(a), {line_mesh(), {Shard(2)}}), false, 1e-12);
  check_any_thread_count([&]() -> Inputs { return {svd(a, {.full_matrices = false}).U}; });
}

// A weighted sum of every factor.
Tensor loss_of(const Tensor& a, int seed) {
  Arbitrary any(seed);
  const auto weigh = [&](const Tensor& x) { return sum(x * any.normal(x.shape(), f64)); };
  if (seed % 4 == 0) return weigh(svdvals(a));
  if (seed % 2 == 1) {
    const auto [q, r] = qr(a);
    const Tensor of_q = weigh(q);
    return of_q + weigh(r);
  }
  const auto [u, s, vh] = svd(a, {.full_matrices = false});
  const Tensor of_u = weigh(u), of_s = weigh(s);
  return of_u + of_s + weigh(vh);
}

TEST_CASE("factors, with their signs and gradients, do not depend on the layout") {
  const int seed = GENERATE(range(0, 48));
  Arbitrary any(seed);
  const Tensor whole = any.normal(any_matrices(any, 1), f64);
  const Tensor a = split_long_side(any, whole).requires_grad_();
  CAPTURE(seed, a.shape(), a.layout());
  const PlanChooser chooser = prefer_summaries();
  const Tensor loss = loss_of(a, seed);
  CHECK_SAME(loss, loss_of(whole, seed), 1e-10);

  loss.backward();
  const Tensor step = any.normal(whole.shape(), f64) * 1e-6;
  const Tensor change = (loss_of(whole + step, seed) - loss_of(whole - step, seed)) / 2;
  CHECK_SAME(sum(a.grad() * step) * 1e6, change * 1e6, 1e-6);
}

TEST_CASE("a long matrix needs one small collective each way, and is never whole") {
  const Mesh mesh = line_mesh();
  const bool is_tall = GENERATE(true, false);
  const std::function<Inputs(const Tensor&)> factorizations[] = {
      [](const Tensor& a) -> Inputs { return {svdvals(a)}; },
      [](const Tensor& a) -> Inputs {
        const auto [u, s, vh] = svd(a, {.full_matrices = false});
        return {u, s, vh};
      },
      [](const Tensor& a) -> Inputs {
        const auto [q, r] = qr(a);
        return {q, r};
      }};
  const Tensor a = randn(is_tall ? Shape{4000, 4} : Shape{4, 4000},
                         {mesh, {Shard(is_tall ? 0 : 1)}}, {.requires_grad = true});
  const auto check_small = [](const CommStats& traffic) {
    CHECK(traffic.collectives <= 1);
    CHECK(traffic.bytes_received <= world_size() * 4 * 4 * 4);
  };
  for (const auto& factor : factorizations) {
    Inputs factors, seeds;
    check_small(traffic_of([&] { factors = factor(a); }));
    for (const Tensor& part : factors) {
      CHECK((part.numel() <= 16 || part.layout() == a.layout()));
      seeds.push_back(ones_like(part));
    }
    check_small(traffic_of([&] { backward(factors, seeds); }));
  }
  CHECK(peak_of([&] { svdvals(a); }) < 4000 * 4 * 4 / world_size() + 8192);
}

TEST_CASE("singular values of an ill-conditioned matrix keep their accuracy") {
  constexpr std::int64_t kRows = 100000, kColumns = 64;
  const Mesh mesh = line_mesh();
  const Tensor u = qr(randn({kRows, kColumns}, {mesh, {Shard(0)}}, {.dtype = f64})).Q;
  const Tensor v = qr(Arbitrary(1).normal({kColumns, kColumns}, f64)).Q;
  const Tensor values = exp(arange(kColumns).to(f64) * (std::log(1e-12) / (kColumns - 1)));
  CHECK_SAME(svdvals(matmul(u * values, v)), values, 0.5e-14);
}

TEST_CASE("columns whose squares leave the range of f32 factor as well") {
  const Tensor a = Arbitrary(1).normal({30, 3});
  for (const double scale : {0x1p-90, 0x1p90})
    CHECK_SAME(svdvals(a * scale) / scale, svdvals(a), 1e-5);
}

TEST_CASE("factorizations refuse what they cannot do") {
  const Tensor tall = expand(ones({1, 3}), {1000000, 3});
  CHECK_THROWS_WITH(svd(tall), Mentions("full_matrices"));
  CHECK_THROWS_WITH(qr(tall, {.mode = "complete"}), Mentions("reduced"));
  CHECK_THROWS_WITH(svdvals(ones({3, 3}).to(i64)), Mentions("floating"));
  CHECK_THROWS_WITH(svdvals(full({3, 3}, NAN)).to_vector<float>(), Mentions("converge"));
}

}  // namespace
}  // namespace tessera::test
