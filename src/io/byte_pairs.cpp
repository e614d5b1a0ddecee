#include "src/io/byte_pairs.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <queue>

#include "src/io/settings.h"

namespace tessera::bpe {
namespace {

// How far ids may run beyond the number of tokens.
constexpr std::int64_t kSpareIds = 1 << 16;

// Bytes that Latin-1 prints stand for themselves, and the others take the code points from 256 on.
constexpr std::array<int, 256> kCodePoints = [] {
  std::array<int, 256> points = {};
  for (int byte = 0, spare = 256; byte < 256; ++byte) {
    const bool prints = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    points[byte] = prints ? byte : spare++;
  }
  return points;
}();

// The inverse, plus one; 0 for a code point that stands for no byte.
constexpr std::array<int, 0x800> kBytesPlusOne = [] {
  std::array<int, 0x800> bytes = {};
  for (int byte = 0; byte < 256; ++byte) bytes[kCodePoints[byte]] = byte + 1;
  return bytes;
}();

std::string_view first_character(std::string_view utf8) {
  return utf8.substr(0, std::max(1, std::countl_one(static_cast<std::uint8_t>(utf8[0]))));
}

std::optional<std::string> bytes_named(std::string_view name) {
  std::string bytes;
  while (!name.empty()) {
    const std::string_view letter = first_character(name);
    if (letter.size() > 2) return std::nullopt;
    const int point =
        letter.size() == 1 ? letter[0] & 0xff : (letter[0] & 0x1f) << 6 | (letter[1] & 0x3f);
    if (kBytesPlusOne[point] == 0) return std::nullopt;
    bytes += static_cast<char>(kBytesPlusOne[point] - 1);
    name.remove_prefix(letter.size());
  }
  return bytes;
}

std::uint64_t pair_of(Token left, Token right) {
  return static_cast<std::uint64_t>(left) << 32 | static_cast<std::uint32_t>(right);
}

// A merge is written "a b", or ["a", "b"].
std::pair<std::string_view, std::string_view> halves_of(const Json& merge) {
  if (merge.is_list() && merge.items().size() == 2) {
    return {merge.items()[0].text(), merge.items()[1].text()};
  }
  const std::string_view text = merge.text();
  if (std::count(text.begin(), text.end(), ' ') != 1) merge.refuse("pairs of tokens");
  return {text.substr(0, text.find(' ')), text.substr(text.find(' ') + 1)};
}

}  // namespace

std::string name_of_byte(int byte) {
  const int point = kCodePoints[byte];
  if (point < 0x80) return {static_cast<char>(point)};
  return {static_cast<char>(0xc0 | point >> 6), static_cast<char>(0x80 | (point & 0x3f))};
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  result.reserve(text.size());
  for (std::size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  result.append(text);
  return result;
}

BytePairs::BytePairs(const Json& model, bool is_byte_level)
    : is_byte_level_(is_byte_level), prefers_whole_words_(flag_or(model, "ignore_merges", false)) {
  require_setting(model, "type", {R"("BPE")"});
  require_setting(model, "continuing_subword_prefix", {R"("")"});
  require_setting(model, "end_of_word_suffix", {R"("")"});
  if (const Json* dropout = find_setting(model, "dropout"); dropout && dropout->real() != 0) {
    dropout->refuse("null");
  }
  require(is_byte_level || flag_or(model, "byte_fallback", false),
          "Tessera needs a 'ByteLevel' pre-tokenizer or 'byte_fallback', and there is neither");
  const TextMap<Token> by_name = read_vocabulary(model.at("vocab"));
  read_merges(model.at("merges"), by_name);

  // Like `tokenizers`, a byte-level vocabulary that has no stand-in drops the bytes that it lacks.
  const bool drops = is_byte_level && find_setting(model, "unk_token") == nullptr;
  for (int byte = 0; byte < 256; ++byte) {
    const std::string name = is_byte_level ? name_of_byte(byte) : fmt::format("<0x{:02X}>", byte);
    const auto found = by_name.find(name);
    require(found != by_name.end() || drops,
            "the vocabulary lacks the byte {:#04x}, and Tessera does not implement 'unk_token'",
            byte);
    by_byte_[byte] = found == by_name.end() ? kNone : found->second;
    if (found != by_name.end()) pieces_[found->second] = std::string(1, byte);
  }
}

Token BytePairs::define(const Json& id, std::string piece) {
  const std::int64_t token = id.integer();
  if (token < 0 || token >= id_limit_) id.refuse(fmt::format("an id below {}", id_limit_));
  if (token >= std::ssize(pieces_)) pieces_.resize(token + 1);
  pieces_[token] = std::move(piece);
  return static_cast<Token>(token);
}

TextMap<Token> BytePairs::read_vocabulary(const Json& vocabulary) {
  id_limit_ = std::ssize(vocabulary.members()) + kSpareIds;
  edges_.resize(id_limit_);
  TextMap<Token> by_name(vocabulary.members().size());
  for (const Json& entry : vocabulary.members()) {
    const std::string& name = entry.key();
    require(!name.empty(), "the vocabulary has an empty token");
    const std::optional<std::string> text = is_byte_level_ ? bytes_named(name) : name;
    const Token token =
        define(entry, is_byte_level_ ? text.value_or(name) : replace_all(name, kSpaceMark, " "));
    edges_[token] = {static_cast<std::uint8_t>(name.front()),
                     static_cast<std::uint8_t>(name.back())};
    by_name.emplace(name, token);
    if (text && (prefers_whole_words_ || !is_byte_level_)) by_text_.emplace(*text, token);
  }
  return by_name;
}

void BytePairs::read_merges(const Json& merges, const TextMap<Token>& by_name) {
  merges_.reserve(merges.items().size());
  std::uint32_t rank = 0;
  const auto token_of = [&](std::string_view name) {
    const auto found = by_name.find(name);
    require(found != by_name.end(), "merge {} needs '{:.60}', which is not in the vocabulary",
            rank + 1, name);
    return found->second;
  };
  for (const Json& merge : merges.items()) {
    const auto [left_name, right_name] = halves_of(merge);
    const Token left = token_of(left_name);
    const Token right = token_of(right_name);
    merges_[pair_of(left, right)] = {rank, token_of(std::string(left_name).append(right_name))};
    closable_.set(seam(left, right));
    ++rank;
  }
}

bool BytePairs::is_bytes() const {
  for (int byte = 0; byte < 256; ++byte) {
    if (by_byte_[byte] != byte) return false;
  }
  return is_byte_level_ && pieces_.size() == 256;
}

const BytePairs::Merge* BytePairs::find_merge(Token left, Token right) const {
  const auto found = merges_.find(pair_of(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

void BytePairs::encode(std::string_view word, std::vector<Token>& tokens) const {
  if (prefers_whole_words_) {
    if (const auto whole = by_text_.find(word); whole != by_text_.end()) {
      return tokens.push_back(whole->second);
    }
  }
  std::size_t start = tokens.size();
  const auto add = [&](Token symbol) {
    if (symbol == kNone) return;
    if (tokens.size() > start && !closable_[seam(tokens.back(), symbol)]) {
      merge(tokens, start);
      start = tokens.size();
    }
    tokens.push_back(symbol);
  };
  while (!word.empty()) {
    const std::string_view letter = first_character(word);
    const auto known = is_byte_level_ ? by_text_.end() : by_text_.find(letter);
    if (known != by_text_.end()) {
      add(known->second);
    } else {
      for (const char byte : letter) add(by_byte_[byte & 0xff]);
    }
    word.remove_prefix(letter.size());
  }
  merge(tokens, start);
}

// The pair of the lowest rank goes first, and the leftmost among equals. A symbol that is merged
// into its left neighbour becomes `kNone`, and candidates that have gone stale are passed over.
void BytePairs::merge(std::vector<Token>& tokens, std::size_t start) const {
  const std::span symbols = std::span(tokens).subspan(start);
  const std::int64_t count = std::ssize(symbols);
  if (count < 2) return;
  std::vector<std::int64_t> before(count), after(count);
  using Candidate = std::pair<std::uint32_t, std::int64_t>;  // Its rank, and its left symbol.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto merge_at = [&](std::int64_t left) {
    const bool is_pair = left >= 0 && symbols[left] != kNone && after[left] < count;
    return is_pair ? find_merge(symbols[left], symbols[after[left]]) : nullptr;
  };
  const auto propose = [&](std::int64_t left) {
    if (const Merge* found = merge_at(left)) candidates.emplace(found->rank, left);
  };
  for (std::int64_t i = 0; i < count; ++i) {
    before[i] = i - 1;
    after[i] = i + 1;
    propose(i);
  }
  while (!candidates.empty()) {
    const auto [rank, left] = candidates.top();
    candidates.pop();
    const Merge* found = merge_at(left);
    if (found == nullptr || found->rank != rank) continue;
    symbols[left] = found->result;
    symbols[after[left]] = kNone;
    after[left] = after[after[left]];
    if (after[left] < count) before[after[left]] = left;
    propose(before[left]);
    propose(left);
  }
  tokens.erase(std::remove(tokens.end() - count, tokens.end(), kNone), tokens.end());
}

}  // namespace tessera::bpe
