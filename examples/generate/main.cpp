// Continues a text with a GPT-2 or a Llama whose layers and vocabulary are split over the ranks:
//
//   mpirun -n 2 generate gpt2/ --prompt "The harbour" --top-k 40
#include <fmt/format.h>
#include <tessera/io/npy.h>
#include <tessera/models/pretrained.h>
#include <tessera/models/sampling.h>
#include <tessera/tessera.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <sstream>
#include <thread>

#include "../common/command_line.h"
#include "../common/printable.h"

namespace ts = tessera;
using Tokens = std::vector<ts::Token>;
using Clock = std::chrono::steady_clock;

namespace {

struct Options {
  std::optional<ts::Mesh> mesh;
  std::optional<std::string> model, ids, logits;
  std::string prompt;
  std::int64_t tokens = 100;
  ts::models::SamplerOptions sampling = {.temperature = 0.8, .top_k = 50};
  bool bf16 = false;
  bool ignore_end = false;
};

std::optional<Options> parse_options(int argc, char** argv) {
  constexpr std::int64_t kMost = 1'000'000'000;
  Options options;
  CommandLine line("generate", "Continues a text with a model that is split over the job's ranks.",
                   "mpirun -n 2 generate gpt2/ --prompt 'The harbour'", {"tp"},
                   "tp=2 splits the model over two ranks");
  line.text("model,--init", options.model, "DIR", "A published or exported model");
  line.flag("--bf16", options.bf16, "Hold the weights in bf16: half the memory, and faster");
  line.text("--prompt", options.prompt, "TEXT", "What to continue (default: the start of a text)");
  line.text("--ids", options.ids, "ID,...",
            "The prompt as ids. Prints ids, and needs no tokenizer");
  line.number("--tokens", options.tokens, 1, kMost, "The most tokens to write");
  line.flag("--ignore-end", options.ignore_end, "Go on after the token that ends a text");
  line.number("--temperature", options.sampling.temperature, 0, 100, "0 always takes the best");
  line.number("--top-k", options.sampling.top_k, 0, kMost, "Draw among the best N; 0 is all");
  line.number("--seed", options.sampling.seed, 0, UINT64_MAX, "Decides the draws");
  line.text("--logits", options.logits, "FILE",
            "Gets the scores at each token of the prompt, as .npy");
  if (!line.parse(argc, argv)) return std::nullopt;
  ts::require(options.model.has_value(), "name the model's folder; see generate --help");
  ts::require(std::filesystem::is_directory(*options.model),
              "a model is a folder with its config.json and weights, but '{}' is none",
              *options.model);
  ts::require(!options.ids || !line.has("--prompt"), "--ids is the prompt: drop --prompt");
  options.mesh = line.mesh();
  return options;
}

Tokens parse_ids(const std::string& text) {
  Tokens ids;
  std::istringstream stream(text);
  for (std::string id; std::getline(stream, id, ',');) {
    ids.push_back(parse_number<ts::Token>("--ids", id, 0, INT32_MAX));
  }
  return ids;
}

// Prints tokens as they come: as text, in whole characters, or without a tokenizer as ids.
class Printer {
 public:
  Printer(const std::optional<ts::Tokenizer>& tokenizer, const std::string& prompt)
      : tokenizer_(tokenizer) {
    ts::print_once(printable(prompt));
  }

  void print(ts::Token token) {
    if (!tokenizer_) return ts::print_once(fmt::format("{}{}", std::exchange(comma_, ","), token));
    held_ += tokenizer_->piece(token);
    if (!ends_unfinished(held_)) ts::print_once(printable(std::exchange(held_, {})));
  }
  void finish() const { ts::println("{}", printable(held_)); }

 private:
  const std::optional<ts::Tokenizer>& tokenizer_;
  std::string held_;
  const char* comma_ = "";
};

double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

void generate(const Options& options) {
  const Clock::time_point started = Clock::now();
  const ts::models::SpecialTokens special = ts::models::read_special_tokens(*options.model);
  std::optional<ts::Tokenizer> tokenizer;
  Tokens prompt = options.ids ? parse_ids(*options.ids)
                              : tokenizer.emplace(*options.model).encode(options.prompt);
  if (prompt.empty() && special.begin) prompt = {*special.begin};

  const ts::models::LanguageModel model = ts::models::load_pretrained(
      *options.model, *options.mesh, {.dtype = options.bf16 ? ts::bf16 : ts::f32});
  ts::models::Sampler sampler(model, prompt, options.sampling);
  const Clock::time_point loaded = Clock::now();
  if (options.logits) {
    const ts::NoGrad no_grad;
    const ts::Tensor ids =
        ts::tensor(prompt, {1, std::ssize(prompt)}, {.device = options.mesh->device()});
    ts::save_npy(*options.logits, ts::squeeze(model.logits(ids), 0));
  }

  Printer printer(tokenizer, options.prompt);
  ts::Token token = sampler.next();
  const Clock::time_point first = Clock::now();
  std::int64_t count = 1;
  while (options.ignore_end || std::count(special.ends.begin(), special.ends.end(), token) == 0) {
    printer.print(token);
    if (count == options.tokens) break;
    token = sampler.next();
    ++count;
  }
  printer.finish();

  if (ts::rank() != 0) return;
  const Clock::time_point last = Clock::now();
  // mpirun forwards the two streams apart, and would put these lines in the middle of the text.
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  fmt::print(stderr, "Loaded in {:.2f} s, and read {} tokens in {:.2f} s.\n",
             seconds_between(started, loaded), prompt.size(), seconds_between(loaded, first));
  if (count > 1) {
    fmt::print(stderr, "Wrote {} tokens, at {:.1f} tokens/s.\n", count,
               (count - 1) / seconds_between(first, last));
  }
}

}  // namespace

int main(int argc, char** argv) {
  return ts::run(argc, argv, [&] {
    if (const std::optional<Options> options = parse_options(argc, argv)) generate(*options);
  });
}
