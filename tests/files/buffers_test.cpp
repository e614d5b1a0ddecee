#include <dlpack/dlpack.h>
#include <tessera/buffers.h>
#include <tessera/dlpack.h>

#include <numeric>

#include "tests/support/tensors.h"

namespace tessera::test {
namespace {

TEST_CASE("buffers with halos, cut as their owners like, are one tensor") {
  // Rank r owns r + 1 rows of three columns, but the second owns none. A halo surrounds them.
  const auto rows_of = [](int owner) { return owner == 1 ? 0 : owner + 1; };
  std::int64_t first = 0, total = 0;
  for (int owner = 0; owner < world_size(); total += rows_of(owner++)) {
    if (owner == rank()) first = total;
  }
  const int rows = rows_of(rank());
  std::vector<double> grid((rows + 2) * 5, -1);
  for (int i = 0; i < rows * 3; ++i) grid[(i / 3 + 1) * 5 + i % 3 + 1] = first * 3 + i;

  const Tensor x = from_local(from_blob(&grid[6], {rows, 3}, {.strides = {5, 1}}),
                              {line_mesh().to(Device::cpu), {Shard(0)}});
  const Tensor whole =
      reshape(arange(total * 3, {.dtype = f64, .device = Device::cpu}), {total, 3});
  CHECK_SAME(x, whole);
  CHECK_SAME(flatten(x), flatten(whole));
  CHECK_SAME(flatten(contiguous(x)), flatten(whole));
  CHECK_SAME(matmul(transpose(x, 0, 1), x), matmul(transpose(whole, 0, 1), whole));
  if (world_size() > 1) CHECK_THROWS_WITH(flatten(x).zero_(), Mentions("is a copy"));
  x.copy_(x * 2);
  CHECK(std::count(grid.begin(), grid.end(), -1) == std::ssize(grid) - rows * 3);
  if (rows > 0) {
    CHECK(grid[7] == 2 * (first * 3 + 1));
    grid[6] += 1000;
  }
  CHECK(sum(x - 2 * whole).item<double>() == 1000 * (world_size() - (world_size() > 1)));
}

TEST_CASE("a buffer is released once, after its last view, and is never used as scratch") {
  std::vector<float> values = {1, 2};
  int releases = 0;
  const BlobOptions options = {.deleter = [&](void* data) { releases += data == values.data(); }};
  Tensor view = narrow(from_blob(values.data(), {2}, options), 0, 1, 1);
  CHECK((releases == 0 && view.item<float>() == 2));
  view = {};
  CHECK(releases == 1);

  const Tensor weight = zeros({2}, {.device = Device::cpu, .requires_grad = true});
  for (int i = 0; i < 2; ++i) (weight + 0).backward(from_blob(values.data(), {2}));
  CHECK(values == std::vector<float>{1, 2});

  char* bytes = reinterpret_cast<char*>(values.data());
  CHECK_THROWS_WITH(from_blob(bytes + 1, {1}, f32, options), Mentions("multiple of 4 bytes"));
  CHECK_THROWS_WITH(from_blob(bytes, {2}, f32, {.strides = {-1}}), Mentions("backwards"));
  CHECK_THROWS_WITH(from_blob(bytes, {2}, f32, {.strides = {1, 1}}), Mentions("needs 1 strides"));
  CHECK_THROWS_WITH(from_blob(bytes, {3}, f32, {.strides = {INT64_MAX}}), Mentions("2^56"));
  CHECK_THROWS_WITH(from_blob(nullptr, {1}, f32), Mentions("null"));
  CHECK(releases == 1);
}

TEST_CASE("DLPack shares memory both ways, in every dtype and with any strides") {
  for (const DType dtype : kDTypes) {
    const Tensor base = Arbitrary(1).small_integers({4, 6}, i64).to(dtype).clone();
    const Tensor view = transpose(slice(base, 1, 1, 6, 2), 0, 1);
    const Tensor back = from_dlpack(to_dlpack(view));
    CHECK_SAME(back, view);
    back.fill_(1);
    CHECK_SAME(view, ones({3, 4}, {dtype}));
  }
  const std::int64_t before = memory_stats(default_device()).in_use;
  DLManagedTensor* managed = to_dlpack(ones({1000}, {bf16}));
  CHECK((managed->dl_tensor.dtype.code == kDLBfloat && managed->dl_tensor.shape[0] == 1000));
  CHECK(memory_stats(default_device()).in_use > before);
  managed->deleter(managed);
  CHECK(memory_stats(default_device()).in_use == before);
  CHECK_THROWS_WITH(to_dlpack(ones({4}, {line_mesh(), {Shard(0)}})), Mentions("to_local"));
}

TEST_CASE("a foreign DLPack tensor may lack strides and alignment") {
  std::vector<float> values(1 + 300 * 300);
  std::iota(values.begin(), values.end(), -1);
  std::int64_t shape[] = {300, 300};
  int releases = 0;
  DLManagedTensor managed = {
      {values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, sizeof(float)},
      &releases,
      [](DLManagedTensor* self) { ++*static_cast<int*>(self->manager_ctx); }};
  {
    const Tensor x = from_dlpack(&managed);
    const Tensor copy =
        reshape(arange(300 * 300, {.dtype = f32, .device = Device::cpu}), {300, 300});
    CHECK(all(eq(matmul(x, softmax(x, 1)), matmul(copy, softmax(copy, 1)))).item<bool>());
    x.copy_(-copy);
    CHECK((values[0] == -1 && values[3] == -2));
  }
  managed.dl_tensor.dtype = {kDLComplex, 64, 1};
  CHECK_THROWS_WITH(from_dlpack(&managed), Mentions("type code 5"));
  managed.dl_tensor.dtype = {kDLFloat, 32, 1};
  managed.dl_tensor.device = {kDLMetal, 0};
  CHECK_THROWS_WITH(from_dlpack(&managed), Mentions("device type 8"));
  CHECK(releases == 1);
}

}  // namespace
}  // namespace tessera::test
