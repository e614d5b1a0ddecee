#pragma once

#include <tessera/io/checkpoint.h>

#include "corpus.h"

// A step's passages, or those of one part of it.
struct Batch {
  tessera::Tensor tokens, targets;
  // Its part of the whole, by which its mean loss counts.
  double share;
};

// What a run learns from, and what it is judged on. Batches never depend on the mesh.
class Data {
 public:
  explicit Data(const Options& options);

  const std::optional<tessera::Tokenizer>& tokenizer() const { return tokenizer_; }
  const Corpus& training() const { return training_; }
  // None if validation is off, or the data is too short to spare a passage.
  const std::optional<Corpus>& validation() const { return validation_; }

  // The next step's batch, in as many parts as --accumulate says.
  std::vector<Batch> next_step(const tessera::Layout& layout);
  // Passages that do not overlap, spread evenly. They are the same each time.
  std::vector<Batch> validation_batches(const tessera::Layout& layout) const;

  // Of all of --data, the part that is held out too.
  const std::string& fingerprint() const { return fingerprint_; }
  // Adds the place that training has reached.
  void add_to(tessera::State& state);

 private:
  std::vector<Batch> batches(const Corpus& corpus, const std::vector<std::int64_t>& starts,
                             std::int64_t parts, const tessera::Layout& layout) const;

  const Options& options_;
  std::optional<tessera::Tokenizer> tokenizer_;
  Corpus training_;
  std::string fingerprint_;
  std::optional<Corpus> validation_;
  tessera::Generator places_;
  std::int64_t position_ = 0;
};
