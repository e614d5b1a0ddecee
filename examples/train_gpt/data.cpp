#include "data.h"

#include <tessera/distribution.h>
#include <tessera/factories.h>

#include <algorithm>

namespace ts = tessera;

namespace {

// A tenth of the data is held out, up to this many tokens.
constexpr std::int64_t kMostHeldOut = 1 << 21;

}  // namespace

Data::Data(const Options& options)
    : options_(options),
      tokenizer_(choose_tokenizer(options)),
      training_(options.data, tokenizer_, options),
      fingerprint_(options.checkpoint ? training_.fingerprint() : ""),
      places_{.seed = ~options.seed} {  // Not the weights' stream.
  if (options.val_batches == 0) return;
  const std::int64_t held_out = std::min(training_.size() / 10, kMostHeldOut);
  if (options.val_data) {
    validation_.emplace(options.val_data, tokenizer_, options);
  } else if (held_out > options.context) {
    validation_ = training_.split_off(held_out);
  }
}

std::vector<Batch> Data::next_step(const ts::Layout& layout) {
  const std::int64_t limit = training_.size() - options_.context;
  std::vector<std::int64_t> starts(options_.batch);
  if (options_.in_order) {
    for (std::int64_t& start : starts) {
      start = position_ < limit ? position_ : 0;
      position_ = start + options_.context;
    }
  } else {
    const ts::FactoryOptions on_host = {.device = ts::Device::cpu, .generator = &places_};
    starts = ts::randint(0, limit, {options_.batch}, on_host).to_vector<std::int64_t>();
  }
  return batches(training_, starts, options_.accumulate, layout);
}

std::vector<Batch> Data::validation_batches(const ts::Layout& layout) const {
  const std::int64_t passages = (validation_->size() - 1) / options_.context;
  const std::int64_t count = std::min(passages, options_.val_batches * options_.batch);
  std::vector<std::int64_t> starts(count);
  for (std::int64_t i = 0; i < count; ++i) starts[i] = i * passages / count * options_.context;
  const std::int64_t parts = (count * options_.accumulate + options_.batch - 1) / options_.batch;
  return batches(*validation_, starts, parts, layout);
}

std::vector<Batch> Data::batches(const Corpus& corpus, const std::vector<std::int64_t>& starts,
                                 std::int64_t parts, const ts::Layout& layout) const {
  const std::int64_t count = std::ssize(starts);
  std::vector<Batch> result;
  for (std::int64_t part = 0; part < parts; ++part) {
    const std::int64_t first = part * count / parts;
    const std::int64_t rows = (part + 1) * count / parts - first;
    std::vector<std::int64_t> tokens, targets;
    for (const std::int64_t start : std::span(starts).subspan(first, rows)) {
      const Corpus::Tokens passage = corpus.read(start, options_.context + 1);
      tokens.insert(tokens.end(), passage.begin(), passage.end() - 1);
      targets.insert(targets.end(), passage.begin() + 1, passage.end());
    }
    const auto place = [&](const std::vector<std::int64_t>& ids) {
      return ts::distribute(
          ts::tensor(ids, {rows, options_.context}, {.device = layout.mesh().device()}), layout);
    };
    result.push_back({place(tokens), place(targets), static_cast<double>(rows) / count});
  }
  return result;
}

void Data::add_to(ts::State& state) {
  state.add("data.places", &places_).add("data.position", &position_);
}
