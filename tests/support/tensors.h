#pragma once

#include <tessera/tessera.h>

#include <functional>
#include <random>

#include "tests/support/catch.h"

// What tests of tensors share. Every rank makes the same calls with the same seeds.
namespace tessera::test {

// All ranks on one axis, `x`.
Mesh line_mesh();

// The line, and on four ranks also 2x2.
std::vector<Mesh> all_meshes();

// Seeded, arbitrary inputs.
class Arbitrary {
 public:
  explicit Arbitrary(int seed) : random_(seed), generator_{static_cast<std::uint64_t>(seed)} {}

  // From `low` to `high`, both included.
  int integer(int low, int high);
  bool one_in(int count) { return integer(1, count) == 1; }
  // A mesh of all ranks, with one to three axes, at times in another order.
  Mesh mesh();
  // Of up to three dimensions, at times empty.
  Shape shape();
  // Replicated, sharded, nested in either order, with any cuts, and if asked for, pending sums.
  Layout layout(const Mesh& mesh, const Shape& shape, bool with_pending = true);
  // Plain values whose sums are exact.
  Tensor small_integers(const Shape& shape, DType dtype = f32);
  Tensor normal(const Shape& shape, DType dtype = f32);

 private:
  std::mt19937 random_;
  Generator generator_;
};

// Like `distribute`, but the terms of a pending sum are spread over the ranks, exactly.
Tensor place(const Tensor& whole, const Layout& layout);

// Empty if the two have one shape and dtype, and `|got - want| <= tolerance * (1 + |want|)`
// everywhere, with NaN matching NaN. Otherwise it says where they differ. It reads both.
std::string difference(const Tensor& got, const Tensor& want, double tolerance = 0);

// What this rank exchanges while `work` runs.
CommStats traffic_of(const std::function<void()>& work);

}  // namespace tessera::test

// CHECK_SAME(got, want) or CHECK_SAME(got, want, tolerance).
// NOLINTNEXTLINE(readability-container-size-empty): comparing makes a failure show the text.
#define CHECK_SAME(...) CHECK(tessera::test::difference(__VA_ARGS__) == std::string())
