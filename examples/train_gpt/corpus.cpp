#include "corpus.h"

#include <sys/stat.h>
#include <tessera/run.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "report.h"
#include "story.h"

namespace ts = tessera;

namespace {

// Every rank holds such a text and its tokens.
constexpr std::int64_t kLargestText = 1 << 30;

// Checked first, because opening a pipe would wait for a writer.
void require_file(const std::string& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0 || access(path.c_str(), R_OK) != 0) {
    ts::fail("cannot read the data file '{}': {}", path, std::strerror(errno));
  }
  ts::require(S_ISREG(status.st_mode), "the data must be a file, but '{}' is {}", path,
              S_ISDIR(status.st_mode) ? "a directory" : "a pipe or a device");
}

bool is_token_file(const Options::Path& path) {
  if (path) require_file(*path);
  return path && ts::TokenFile::is_token_file(*path);
}

// Whether it starts with a byte-order mark or a line that ends in CRLF. Its bytes are then not yet
// its tokens.
bool is_from_windows(const ts::TokenFile& bytes) {
  const Corpus::Tokens first = bytes.read(0, std::min<std::int64_t>(bytes.size(), 1 << 16));
  const std::string head(first.begin(), first.end());
  return head.starts_with("\xEF\xBB\xBF") || head.starts_with("\xFF\xFE") ||
         head.starts_with("\xFE\xFF") || head.substr(0, head.find('\n') + 1).ends_with("\r\n");
}

}  // namespace

std::optional<ts::Tokenizer> choose_tokenizer(const Options& options) {
  Options::Path folder = options.init;
  if (options.config) {
    const std::filesystem::path path = std::filesystem::absolute(*options.config);
    folder = std::filesystem::is_directory(path) ? path : path.parent_path();
  }
  const bool is_there = folder && ts::Tokenizer::is_in(*folder);
  if (!is_token_file(options.data)) {
    return is_there || options.init ? ts::Tokenizer(*folder) : ts::Tokenizer::bytes();
  }
  try {
    if (is_there) return ts::Tokenizer(*folder);
  } catch (const ts::Error& error) {
    ts::println("Training without a tokenizer, to sample with or to export: {}", error.what());
  }
  return std::nullopt;
}

Corpus::Corpus(const Options::Path& path, const std::optional<ts::Tokenizer>& tokenizer,
               const Options& options)
    : name_(path ? fmt::format("'{}'", *path) : "the built-in story"),
      unit_(tokenizer && tokenizer->is_bytes() ? "bytes" : "tokens") {
  const std::int64_t vocab = options.model.vocab;
  if (is_token_file(path)) {
    take(ts::TokenFile(*path, vocab));
  } else if (!tokenizer) {
    ts::fail("{} is a text, but the model has no tokenizer: give a token file", name_);
  } else if (!path) {
    take(kStory, *tokenizer, vocab);
  } else if (const auto bytes = ts::TokenFile::of_bytes(*path);
             tokenizer->is_bytes() && vocab >= tokenizer->size() && !is_from_windows(bytes)) {
    take(bytes);
  } else {
    ts::require(
        bytes.size() <= kLargestText,
        "{} has {} bytes, and a text that must be tokenized may have 1 GiB: give a token file",
        name_, with_commas(bytes.size()));
    take(ts::read_text(*path), *tokenizer, vocab);
  }
  ts::require(size_ > options.context,
              "{} is too short: it has {} {}, and --context {} needs at least {}", name_, size_,
              unit_, options.context, options.context + 1);
}

void Corpus::take(const ts::TokenFile& file) {
  size_ = file.size();
  read_ = [file](std::int64_t start, std::int64_t count) { return file.read(start, count); };
}

void Corpus::take(const std::string& text, const ts::Tokenizer& tokenizer, std::int64_t vocab) {
  const auto tokens = std::make_shared<Tokens>();
  try {
    *tokens = tokenizer.encode(text);
  } catch (const ts::Error& error) {
    ts::fail("{}: {}", name_, error.what());
  }
  for (const ts::Token token : *tokens) {
    ts::require(token < vocab, "{} has the token {}, but the model's vocabulary has only {}", name_,
                token, vocab);
  }
  size_ = std::ssize(*tokens);
  read_ = [tokens](std::int64_t start, std::int64_t count) {
    return Tokens(tokens->begin() + start, tokens->begin() + start + count);
  };
}

std::string Corpus::description() const {
  return fmt::format("{} {} of {}", with_commas(size_), unit_, name_);
}

Corpus Corpus::split_off(std::int64_t count) {
  size_ -= count;
  Corpus end = *this;
  end.start_ += size_;
  end.size_ = count;
  return end;
}

std::string Corpus::fingerprint() const {
  constexpr std::int64_t kPassages = 256, kLength = 4096;
  std::uint64_t hash = 0;
  for (std::int64_t start = 0; start < size_; start += std::max(kLength, size_ / kPassages)) {
    for (const ts::Token token : read(start, std::min(kLength, size_ - start))) {
      hash = (hash ^ token) * 0x100000001b3;
    }
  }
  return fmt::format("{} tokens with the hash {:016x}", with_commas(size_), hash);
}
