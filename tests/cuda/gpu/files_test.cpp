#include <tessera/dlpack.h>
#include <tessera/io/checkpoint.h>
#include <tessera/io/safetensors.h>

#include "tests/support/shared_folder.h"
#include "tests/support/tensors.h"

namespace tessera::test {

TEST_CASE("a checkpoint crosses between GPUs and CPUs", "[job]") {
  const SharedFolder folder;
  const Tensor whole = Arbitrary(1).small_integers({9, 6});
  const Tensor pending = place(whole, {line_mesh(), {Partial()}});
  const Tensor on_cpu = zeros({9, 6}, {line_mesh().to(Device::cpu), {Shard(1)}});
  const Tensor on_gpu = zeros({9, 6}, {line_mesh(), {Shard(0)}});
  REQUIRE(on_gpu.device() == Device::cuda);
  Checkpoints checkpoints(folder.path());
  checkpoints.save(1, State().add("x", pending));
  checkpoints.resume(State().add("x", on_cpu));
  checkpoints.save(2, State().add("x", on_cpu));
  checkpoints.resume(State().add("x", on_gpu));
  CHECK_SAME(on_gpu, whole);
}

TEST_CASE("safetensors are transposed and converted on GPUs", "[job]") {
  const SharedFolder folder;
  const Tensor whole = Arbitrary(2).small_integers({9, 6});
  const Tensor rows = distribute(whole, {line_mesh(), {Shard(0)}});
  write_safetensors(folder.path("a"), {{"x", {rows}, 0, true, bf16}});
  Safetensors(folder.path("a")).read({{"x", rows.zero_(), {}, true}});
  CHECK_SAME(rows, whole);
}

TEST_CASE("DLPack shares a GPU's memory", "[job]") {
  const Tensor x = zeros({9});
  const Tensor shared = from_dlpack(to_dlpack(narrow(x, 0, 1, 7)));
  REQUIRE(shared.device() == Device::cuda);
  shared.fill_(1);
  CHECK(sum(x).item<float>() == 7);
}

}  // namespace tessera::test
