#pragma once

#include <tessera/io/token_file.h>

#include <functional>

#include "options.h"

// That of --init or --config, or else one that takes bytes. A token file needs none.
std::optional<tessera::Tokenizer> choose_tokenizer(const Options& options);

// A run of tokens. Token files, and texts whose bytes are their tokens, are read passage by
// passage, so they may be larger than memory.
class Corpus {
 public:
  using Tokens = std::vector<tessera::Token>;

  // A file, or else the built-in story. Throws unless it is longer than --context.
  Corpus(const Options::Path& path, const std::optional<tessera::Tokenizer>& tokenizer,
         const Options& options);

  // `1,234 tokens of 'book.txt'`.
  std::string description() const;
  std::int64_t size() const { return size_; }
  Tokens read(std::int64_t start, std::int64_t count) const { return read_(start_ + start, count); }
  // Removes the last `count` tokens, and returns them.
  Corpus split_off(std::int64_t count);
  // The size, and a hash of passages from all over it.
  std::string fingerprint() const;

 private:
  void take(const tessera::TokenFile& file);
  void take(const std::string& text, const tessera::Tokenizer& tokenizer, std::int64_t vocab);

  std::string name_;
  const char* unit_;
  std::function<Tokens(std::int64_t, std::int64_t)> read_;
  std::int64_t start_ = 0;
  std::int64_t size_ = 0;
};
