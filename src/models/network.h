#pragma once

#include <tessera/models/language_model.h>

#include <functional>

// What sets the families apart. `LanguageModel` does the rest for both.
namespace tessera::models {

struct Network {
  // Takes and gives the residual stream.
  using Block = std::function<Tensor(const Tensor& x, const nn::Rotation&, nn::KeyValueCache*)>;

  // The residual stream of tokens whose first is at position `start`.
  std::function<Tensor(const Tensor& tokens, std::int64_t start)> embed;
  std::optional<nn::RotaryEmbedding> rotary;
  std::vector<Block> blocks;
  nn::Norm final_norm;
  // For a tied head.
  nn::Parameter token_table;
};

// A family's code, and the patterns by which tensor parallelism finds its layers. Each pair of
// projections splits the outputs of the first and the inputs of the second, so that nothing moves
// between them.
struct Blueprint {
  Network (*build)(const nn::Module& root, const Config& config, const nn::Dropout& drop);
  const char* token_table;
  std::vector<const char*> first_projections;
  std::vector<const char*> second_projections;
  const char* norms;
};

const Blueprint& gpt2_blueprint();
const Blueprint& llama_blueprint();

inline constexpr double kInitialDeviation = 0.02;

// What adds to the residual stream starts smaller, so that its variance does not grow with depth.
nn::LinearOptions projection_options(const Config& config, bool bias, bool adds_to_stream);

}  // namespace tessera::models
