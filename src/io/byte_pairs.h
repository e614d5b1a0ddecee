#pragma once

#include <tessera/io/tokenizer.h>

#include <array>
#include <bitset>
#include <unordered_map>

#include "src/layout/json.h"

namespace tessera::bpe {

// A map that can be asked with a `string_view`.
struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;
};
template <class Value>
using TextMap = std::unordered_map<std::string, Value, TextHash, std::equal_to<>>;

// What stands for a space in SentencePiece's vocabularies.
inline constexpr std::string_view kSpaceMark = "\u2581";

// The printable character that stands for `byte` in a byte-level vocabulary.
std::string name_of_byte(int byte);

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// A vocabulary and its merges: the `model` of a tokenizer.json.
class BytePairs {
 public:
  BytePairs(const Json& model, bool is_byte_level);

  // Appends the tokens of one word, in time n log n of its longest run of symbols that can merge.
  void encode(std::string_view word, std::vector<Token>& tokens) const;

  // Gives a token its text, and returns its id.
  Token define(const Json& id, std::string piece);
  // The bytes of each token, by id.
  const std::vector<std::string>& pieces() const { return pieces_; }
  bool is_bytes() const;

 private:
  static constexpr Token kNone = -1;

  struct Merge {
    std::uint32_t rank;
    Token result;
  };
  // The first and last byte of a token's name.
  struct Edges {
    std::uint8_t first = 0;
    std::uint8_t last = 0;
  };

  TextMap<Token> read_vocabulary(const Json& vocabulary);
  void read_merges(const Json& merges, const TextMap<Token>& by_name);
  const Merge* find_merge(Token left, Token right) const;
  std::size_t seam(Token left, Token right) const {
    return edges_[left].last * 256 + edges_[right].first;
  }
  // Merges `tokens` from `start` on, in place.
  void merge(std::vector<Token>& tokens, std::size_t start) const;

  bool is_byte_level_;
  bool prefers_whole_words_;
  std::int64_t id_limit_ = 0;
  std::vector<std::string> pieces_;
  std::vector<Edges> edges_;
  // By the bytes that they have in a word.
  TextMap<Token> by_text_;
  std::array<Token, 256> by_byte_ = {};
  std::unordered_map<std::uint64_t, Merge> merges_;
  // The seams that some merge closes. A word may be cut at any other.
  std::bitset<256 * 256> closable_;
};

}  // namespace tessera::bpe
