#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

/// A token's number in its vocabulary.
using Token = std::int32_t;

struct EncodeOptions {
  /// Whether to add what the tokenizer puts around every text, such as Llama's `<s>`.
  bool add_special_tokens = true;
};

/// Byte-pair encoding that gives the ids of Hugging Face's `tokenizers`: over bytes, as in GPT-2,
/// SmolLM2 and Llama 3, or over characters with bytes as a fallback, as in Llama 2. A file that
/// asks for anything else is refused by name. A cheap, immutable handle.
class Tokenizer {
 public:
  /// From the folder's `tokenizer.json`, or else its `vocab.json` and `merges.txt`.
  explicit Tokenizer(const std::string& folder);
  /// From the text of a `tokenizer.json`.
  static Tokenizer parse(std::string_view json);
  /// Each byte is the token of its value, so any bytes can be encoded.
  static Tokenizer bytes();
  /// Whether `folder` has the files that the constructor looks for.
  static bool is_in(const std::string& folder);

  /// One more than the greatest id.
  std::int64_t size() const;
  /// Whether every byte is a token and nothing else is, as in `bytes()`.
  bool is_bytes() const;

  /// The text of a special token, such as `<|endoftext|>`, becomes that token. Throws, naming the
  /// place, if the tokenizer works on characters and `text` is not UTF-8.
  std::vector<Token> encode(std::string_view text, const EncodeOptions& options = {}) const;
  /// The pieces of `tokens`, joined, without a space that `encode` puts before a text.
  std::string decode(std::span<const Token> tokens) const;
  /// The bytes of one token, which may be part of a character. Empty for an id that has no token,
  /// as in a model whose vocabulary is padded.
  std::string_view piece(Token token) const;

  /// Writes the files that it was read from, with their companions such as the chat template, in
  /// place of any tokenizer that `folder` has. It concerns only the rank that calls it.
  void save(const std::string& folder) const;

 private:
  class Pipeline;
  using Files = std::map<std::string, std::string>;

  Tokenizer(std::shared_ptr<const Pipeline> pipeline, Files files);

  std::shared_ptr<const Pipeline> pipeline_;
  std::shared_ptr<const Files> files_;
};

/// A file of text as Linux would have saved it: without a byte-order mark, and with `\n` for each
/// `\r\n`. Throws if it is UTF-16.
std::string read_text(const std::string& path);

}  // namespace tessera
