#include <tessera/io/npy.h>
#include <tessera/tessera.h>

#include <numbers>

#include "tests/cli/shell.h"

namespace tessera::test {
namespace {

// Sines are the eigenvectors of the simulation's step, so its snapshots are known in closed form.
TEST_CASE("snapshots_pca writes the principal components of its simulation") {
  const Scratch scratch;
  const Outcome outcome = shell("launch 3 snapshots_pca " + scratch.path(""));
  REQUIRE_THAT(outcome.out, Mentions("3 components explain 100.0000%"));

  const Tensor places = reshape(arange(1, 1001, {.dtype = f64}), {1000, 1});
  Tensor expected = zeros({1000, 40}, {f64});
  for (const int waves : {4, 9, 20}) {
    const double angle = std::numbers::pi * waves / 1001;
    const double growth = std::log(1 - 0.8 * (1 - std::cos(angle)));
    expected = expected + sin(places * angle) * exp(arange(40, {.dtype = f64}) * (100 * growth));
  }
  const auto largest = [](const Tensor& x) { return max(abs(x)).item<double>(); };
  CHECK(largest(load_npy(scratch.path("snapshots.npy")) - expected) < 1e-10);

  // They are orthonormal eigenvectors of the covariance, and take up all of its trace.
  const Tensor centred = expected - mean(expected, 1, {.keepdim = true});
  const Tensor components = load_npy(scratch.path("components.npy"));
  const Tensor variances = narrow(load_npy(scratch.path("variances.npy")), 0, 0, 3);
  const Tensor mapped = matmul(centred, matmul(transpose(centred, 0, 1), components)) / 39;
  CHECK(largest(mapped - components * variances) < 1e-9);
  CHECK(largest(matmul(transpose(components, 0, 1), components) - eye(3, {f64})) < 1e-12);
  CHECK(largest(sum(variances) - sum(centred * centred) / 39) < 1e-9);
}

}  // namespace
}  // namespace tessera::test
