#pragma once

#include <tessera/models/language_model.h>
#include <tessera/nn.h>

#include "tests/support/tensors.h"

// Small models and batches for them.
namespace tessera::test {

using models::Config;
using models::Family;
using models::LanguageModel;
using models::ModelOptions;

// Three ranks divide none of these sizes, and four are more than there are key heads.
inline std::vector<Config> tiny_configs() {
  const Config gpt2 = {.vocab = 11, .context = 5, .layers = 2, .heads = 2, .width = 8};
  Config grouped = gpt2;
  grouped.family = Family::llama;
  grouped.hidden = 7;
  grouped.heads = 4;
  grouped.key_heads = 2;
  grouped.head_width = 4;
  grouped.tied_head = false;
  Config one_key = grouped;
  one_key.key_heads = 1;
  one_key.tied_head = one_key.attention_bias = one_key.mlp_bias = true;
  return {gpt2, grouped, one_key};
}

inline Mesh own_mesh() { return Mesh({{"dp", 1}}, {.ranks = {rank()}}); }

inline std::vector<Mesh> model_meshes() {
  std::vector<Mesh> meshes = {Mesh({{"dp", world_size()}}), Mesh({{"tp", world_size()}})};
  if (world_size() == 4) {
    meshes.push_back(Mesh({{"dp", 2}, {"fsdp", 2}}));
    meshes.push_back(Mesh({{"tp", 2}, {"dp", 2}}));
    meshes.push_back(Mesh({{"dp", 2}, {"tp", 2}}));
  }
  return meshes;
}

// The same parameters on any mesh. They are moved off their zeros and ones, which would hide
// mistakes, and are large enough for attention to matter.
inline LanguageModel shaken_model(const Config& config, const Mesh& mesh,
                                  const ModelOptions& options = {.dtype = f64}) {
  manual_seed(3);
  LanguageModel model(config, mesh, options);
  const NoGrad no_grad;
  for (const Tensor& parameter : model.parameters().tensors()) {
    add_(parameter, randn_like(parameter), {.alpha = 0.3});
  }
  return model;
}

inline Tensor random_tokens(const LanguageModel& model, std::int64_t batch, std::uint64_t seed) {
  Generator generator{seed};
  return randint(0, model.config().vocab, {batch, model.config().context}, model.batch_layout(),
                 {.generator = &generator});
}

inline Tensor random_loss(const LanguageModel& model, std::int64_t batch) {
  return model.loss(random_tokens(model, batch, 1), random_tokens(model, batch, 2));
}

inline Tensor train_step(const LanguageModel& model, nn::Optimizer& optimizer, std::int64_t batch) {
  optimizer.zero_grad();
  const Tensor loss = random_loss(model, batch);
  loss.backward();
  nn::clip_grad_norm_(model.parameters().tensors(), 1);
  optimizer.step();
  return loss.detach();
}

}  // namespace tessera::test
