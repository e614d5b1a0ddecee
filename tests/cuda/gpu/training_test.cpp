#include <tessera/io/checkpoint.h>

#include "tests/support/shared_folder.h"
#include "tests/training/models.h"

namespace tessera::test {
namespace {

Mesh grid_on(Device device) {
  const int tp = world_size() % 2 == 0 ? 2 : 1;
  return Mesh({{"dp", world_size() / tp}, {"tp", tp}}, device);
}

LanguageModel seeded_model(Device device, Family family, const ModelOptions& options) {
  manual_seed(3);
  return {{.family = family, .vocab = 37, .context = 8, .layers = 1, .heads = 2, .width = 16},
          grid_on(device),
          options};
}

struct Training {
  Training(Device device, Family family, const ModelOptions& options = {})
      : model(seeded_model(device, family, options)), optimizer(model.parameters(), {.lr = 0.02}) {
    state.add("model", model.parameters().named()).add("optimizer", optimizer.state());
  }

  Tensor losses_of(int steps) {
    std::vector<float> losses(steps);
    for (float& loss : losses) loss = train_step(model, optimizer, 4).item<float>();
    return tensor(losses);
  }

  LanguageModel model;
  nn::AdamW optimizer;
  State state;
};

TEST_CASE("training on GPUs gives the CPU's losses", "[job]") {
  const Tensor wanted = Training(Device::cpu, Family::gpt2).losses_of(6);
  CHECK(select(wanted, 0, -1).item<float>() < select(wanted, 0, 0).item<float>() - 0.5);
  CHECK(max(abs(Training(Device::cuda, Family::gpt2).losses_of(6) - wanted)).item<float>() < 1e-4);
}

TEST_CASE("so does a fully sharded Llama in bf16", "[job]") {
  const ModelOptions options = {.compute_dtype = bf16, .fully_sharded = true};
  CHECK_SAME(Training(Device::cuda, Family::llama, options).losses_of(3),
             Training(Device::cpu, Family::llama, options).losses_of(3), 0x1p-8);
}

TEST_CASE("a run on GPUs resumes with the same bits, and on CPUs with the same losses", "[job]") {
  const SharedFolder folder;
  Checkpoints checkpoints(folder.path("run"));
  Training first(Device::cuda, Family::gpt2);
  first.losses_of(2);
  checkpoints.save(2, first.state);
  const Tensor wanted = first.losses_of(2);
  for (const Device device : {Device::cuda, Device::cpu}) {
    Training resumed(device, Family::gpt2);
    CHECK(checkpoints.resume(resumed.state) == 2);
    CHECK_SAME(resumed.losses_of(2), wanted, device == Device::cuda ? 0 : 2e-5);
  }
}

}  // namespace
}  // namespace tessera::test
