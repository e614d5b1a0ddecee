// Trains a byte-level GPT-2 on a text, then lets it write:
//
//   mpirun -n 4 train_gpt --mesh dp=2,tp=2 --data book.txt
//
// This reads like a program for one device, and every mesh gives the same losses up to rounding.
#include <tessera/nn.h>
#include <tessera/tessera.h>

#include <algorithm>
#include <cmath>

#include "options.h"
#include "report.h"
#include "text.h"

namespace ts = tessera;

namespace {

constexpr double kWarmUpSteps = 20;
constexpr double kMaxGradientNorm = 1;
constexpr double kTemperature = 0.7;

// Each byte is a token. The tensor is plain: every rank makes the same one.
ts::Tensor to_tokens(const std::string& bytes, std::int64_t rows, ts::Device device) {
  return ts::from_bytes(std::as_bytes(std::span(bytes)), {rows, std::ssize(bytes) / rows}, ts::u8,
                        {.dtype = ts::i64, .device = device});
}

struct Batch {
  ts::Tensor tokens, targets;
};

// Passages from random places in the text, which the seed and the step alone decide.
Batch draw_batch(Text& text, const Options& options, std::uint64_t step, const ts::Layout& layout) {
  const std::int64_t length = options.model.context;
  ts::Generator places{.seed = ~options.seed, .draws = step};  // Not the weights' stream.
  const ts::Tensor starts = ts::randint(0, text.size() - length, {options.batch},
                                        {.device = ts::Device::cpu, .generator = &places});
  std::string tokens, targets;
  for (const std::int64_t start : starts.to_vector<std::int64_t>()) {
    const std::string passage = text.read(start, length + 1);
    tokens += passage.substr(0, length);
    targets += passage.substr(1);
  }
  return {ts::distribute(to_tokens(tokens, options.batch, options.device), layout),
          ts::distribute(to_tokens(targets, options.batch, options.device), layout)};
}

void train(const ts::models::LanguageModel& model, Text& text, const Options& options,
           Report& report) {
  const std::vector<ts::Tensor>& parameters = model.parameters().tensors();
  ts::nn::AdamW optimizer(parameters, {.beta2 = 0.95});
  const auto loss_of =
      ts::compile([&](const Batch& batch) { return model.loss(batch.tokens, batch.targets); },
                  {.fuse = options.compile});

  for (std::int64_t step = 1; step <= options.steps; ++step) {
    const Batch batch = draw_batch(text, options, step, model.batch_layout());
    const ts::Tensor loss = loss_of(batch);
    optimizer.zero_grad();
    loss.backward();
    ts::nn::clip_grad_norm_(parameters, kMaxGradientNorm);
    optimizer.set_lr(options.lr * std::min(1.0, step / kWarmUpSteps));
    optimizer.step();

    const float value = loss.item<float>();
    ts::require(std::isfinite(value), "the loss is {} at step {}: try a lower --lr", value, step);
    report.step_done(step, value);
  }
}

// What might follow `window`, one byte at a time.
std::string generate(const ts::models::LanguageModel& model, std::string window,
                     const Options& options) {
  const ts::NoGrad no_grad;
  std::string written;
  while (std::ssize(written) < options.sample) {
    const ts::Tensor scores = ts::select(model.logits(to_tokens(window, 1, options.device)), 1, -1);
    // The best score after adding Gumbel noise is a draw from the softmax, and finding it needs
    // only each rank's best.
    const ts::Tensor noise = -ts::log(-ts::log(ts::rand_like(scores)));
    written += static_cast<char>(ts::argmax(scores / kTemperature + noise, -1).item<int>());
    window = window.substr(1) + written.back();
  }
  return written;
}

}  // namespace

int main(int argc, char** argv) {
  return ts::run(argc, argv, [&] {
    const std::optional<Options> options = parse_options(argc, argv);
    if (!options) return;
    const ts::Mesh mesh(options->axes, options->device);
    Text text(options->data, options->model.context);

    ts::manual_seed(options->seed);
    const ts::models::LanguageModel model(options->model, mesh);

    Report report(*options);
    ts::println("GPT-2 with {} parameters, on mesh {} ({}), learns from {} bytes of {}\n",
                with_commas(model.parameters().numel()), mesh, mesh.device(),
                with_commas(text.size()), text.name());
    train(model, text, *options, report);
    report.training_done();

    if (options->sample > 0) {
      const std::string written = generate(model, text.read(0, options->model.context), *options);
      ts::println("\nThe model writes:\n\n{}", printable(written));
    }
  });
}
