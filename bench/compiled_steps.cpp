// What `ts::compile` gains in a whole training step. Eager and compiled steps of one model
// alternate, so that both meet the same state of the machine.
//
//   mpirun -n 2 bench_compiled_steps tp
#include <tessera/models/language_model.h>
#include <tessera/nn.h>
#include <tessera/tessera.h>

#include <algorithm>
#include <chrono>

namespace ts = tessera;
using ts::models::Family;

namespace {

struct Size {
  std::int64_t layers, width, vocab, batch, context;
  int pairs;
};

// The first is the default of `train_gpt`.
constexpr Size kSizes[] = {{2, 128, 256, 16, 64, 81}, {4, 256, 8192, 8, 128, 9}};

double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

void compare(Family family, const Size& size, const ts::Mesh& mesh) {
  const ts::models::LanguageModel model({.family = family,
                                         .vocab = size.vocab,
                                         .context = size.context,
                                         .layers = size.layers,
                                         .heads = 4,
                                         .width = size.width},
                                        mesh);
  const auto draw = [&] {
    return ts::randint(0, size.vocab, {size.batch, size.context}, model.batch_layout());
  };
  const ts::Tensor tokens = draw(), targets = draw();
  ts::nn::AdamW optimizer(model.parameters(), {.lr = 1e-5});
  const auto loss = [&] { return model.loss(tokens, targets); };
  const auto compiled_loss = ts::compile(loss);
  const auto milliseconds_of_step = [&](bool is_compiled) {
    const auto start = std::chrono::steady_clock::now();
    (is_compiled ? compiled_loss() : loss()).backward();
    ts::nn::clip_grad_norm_(model.parameters().tensors(), 1.0);
    optimizer.step();
    optimizer.zero_grad();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
        .count();
  };

  milliseconds_of_step(false);
  milliseconds_of_step(true);
  std::vector<double> eager, compiled, ratios;
  for (int pair = 0; pair < size.pairs; ++pair) {
    for (const bool is_compiled : {pair % 2 == 0, pair % 2 != 0})
      (is_compiled ? compiled : eager).push_back(milliseconds_of_step(is_compiled));
    ratios.push_back(eager.back() / compiled.back());
  }
  ts::println("{} of width {} on {}: eager {:.1f} ms, compiled {:.1f} ms, median ratio {:.3f}",
              family == Family::gpt2 ? "GPT-2" : "Llama", size.width, mesh, median(eager),
              median(compiled), median(ratios));
}

}  // namespace

int main(int argc, char** argv) {
  return ts::run(argc, argv, [&] {
    const ts::Mesh mesh({{argc > 1 ? argv[1] : "dp", ts::world_size()}});
    for (const Family family : {Family::gpt2, Family::llama}) {
      for (const Size& size : kSizes) compare(family, size, mesh);
    }
  });
}
