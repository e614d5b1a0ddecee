#include <tessera/io/tokenizer.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "src/io/byte_pairs.h"
#include "src/io/file.h"
#include "src/io/paths.h"
#include "src/io/settings.h"
#include "src/io/word_splitter.h"
#include "src/layout/process.h"

namespace tessera {
namespace {

using namespace bpe;

// Words up to this long are remembered within one text, up to this many at a time.
constexpr std::size_t kLongestRemembered = 64;
constexpr std::size_t kMostRemembered = 1 << 18;

constexpr const char* kFileNames[] = {
    "tokenizer.json",    "tokenizer_config.json", "special_tokens_map.json", "vocab.json",
    "added_tokens.json", "chat_template.jinja",   "tokenizer.model",         "merges.txt"};

bool has_file(const std::string& folder, const char* name) {
  return io::is_file(io::join_path(folder, name));
}

// Tokens that are looked for in the text as it stands, the longest first.
class AddedTokens {
 public:
  void add(const std::string& text, Token token) {
    require(!text.empty(), "the added token {} is empty", token);
    by_text_[text] = token;
    lengths_.insert(text.size());
    can_start_.set(text[0] & 0xff);
  }
  bool empty() const { return by_text_.empty(); }

  // Appends those in `text` to `tokens`, and in their turn passes on the stretches between them.
  void split(std::string_view text, std::vector<Token>& tokens, const TextSink& between) const {
    for (std::size_t at = 0; at < text.size();) {
      const auto found = can_start_[text[at] & 0xff] ? longest(text.substr(at)) : by_text_.end();
      if (found == by_text_.end()) {
        ++at;
        continue;
      }
      if (at > 0) between(text.substr(0, at));
      tokens.push_back(found->second);
      text.remove_prefix(std::exchange(at, 0) + found->first.size());
    }
    if (!text.empty()) between(text);
  }

 private:
  TextMap<Token>::const_iterator longest(std::string_view text) const {
    for (const std::size_t length : lengths_) {
      const auto found = by_text_.find(text.substr(0, length));
      if (found != by_text_.end()) return found;
    }
    return by_text_.end();
  }

  TextMap<Token> by_text_;
  std::set<std::size_t, std::greater<>> lengths_;
  std::bitset<256> can_start_;
};

// A tokenizer.json for a vocabulary over bytes.
Json byte_level(Json vocabulary, Json merges, Json added, bool splits, bool adds_space) {
  const Json words = Json::object({{"type", "ByteLevel"},
                                   {"add_prefix_space", adds_space},
                                   {"trim_offsets", true},
                                   {"use_regex", splits}});
  Json model = Json::object({{"type", "BPE"}});
  model.add("vocab", std::move(vocabulary));
  model.add("merges", std::move(merges));
  Json whole = Json::object({{"version", "1.0"}, {"pre_tokenizer", words}, {"decoder", words}});
  whole.add("added_tokens", std::move(added));
  whole.add("model", std::move(model));
  return whole;
}

// The tokenizer.json that GPT-2's older files amount to.
Json read_older_files(const std::string& folder) {
  Json vocabulary = read_json_file(folder + "/vocab.json");
  Json merges = Json::list();
  for (TextLine& line : read_lines(folder + "/merges.txt")) {
    if (!line.text.starts_with("#version")) merges.add("merges.txt", std::move(line.text));
  }
  const auto optional = [&](const char* name) {
    return has_file(folder, name) ? read_json_file(folder + '/' + name) : Json::object();
  };
  const Json settings = optional("tokenizer_config.json");
  const Json extra = optional("added_tokens.json");

  Json added = Json::list();
  const auto add = [&](const Json* entry) {
    if (entry) added.add(Json::object({{"content", entry->key()}, {"id", *entry}}));
  };
  return at_place(folder, [&] {
    add(vocabulary.find("<|endoftext|>"));
    for (const Json& entry : extra.members()) add(&entry);
    if (const Json* listed = find_setting(settings, "added_tokens_decoder")) {
      for (Json token : listed->members()) {
        token.add("id", parse_json(token.key()));
        added.add(std::move(token));
      }
    }
    require_setting(settings, "add_bos_token", {"false"});
    return byte_level(std::move(vocabulary), std::move(merges), std::move(added), true,
                      flag_or(settings, "add_prefix_space", false));
  });
}

}  // namespace

// The stages of a tokenizer.json. Its padding and truncation serve batches and are left aside, and
// decoding follows from the kind of vocabulary.
class Tokenizer::Pipeline {
 public:
  explicit Pipeline(const Json& file)
      : words_(find_setting(file, "pre_tokenizer")),
        pairs_(file.at("model"), words_.is_byte_level()) {
    if (const Json* normalizer = find_setting(file, "normalizer")) read_normalizer(*normalizer);
    if (const Json* added = find_setting(file, "added_tokens")) {
      for (const Json& token : added->items()) read_added(token);
    }
    if (const Json* processor = find_setting(file, "post_processor")) read_frame(*processor);
  }

  const std::vector<std::string>& pieces() const { return pairs_.pieces(); }
  bool adds_space() const { return adds_mark_ || words_.adds_space(); }
  bool is_bytes() const {
    return !needs_utf8() && pairs_.is_bytes() && raw_.empty() && normalized_.empty() &&
           before_.empty() && after_.empty();
  }

  std::vector<Token> encode(std::string_view text, const EncodeOptions& options) const {
    if (needs_utf8()) Pattern::require_utf8(text);
    std::vector<Token> tokens;
    if (options.add_special_tokens) tokens = before_;
    TextMap<std::pair<std::size_t, std::size_t>> seen;  // Where a word's tokens first stood.
    const TextSink take_word = [&](std::string_view word) {
      if (word.size() > kLongestRemembered) return pairs_.encode(word, tokens);
      if (const auto found = seen.find(word); found != seen.end()) {
        const auto [begin, end] = found->second;
        for (std::size_t i = begin; i < end; ++i) tokens.push_back(tokens[i]);
        return;
      }
      const std::size_t begin = tokens.size();
      pairs_.encode(word, tokens);
      if (seen.size() == kMostRemembered) seen.clear();
      seen.try_emplace(std::string(word), begin, tokens.size());
    };
    raw_.split(text, tokens, [&](std::string_view stretch) {
      const bool is_first = stretch.data() == text.data();
      std::string changed;
      if (adds_mark_ || marks_spaces_) stretch = changed = normalize(stretch);
      normalized_.split(stretch, tokens, [&](std::string_view part) {
        words_.split(part, is_first && part.data() == stretch.data(), take_word);
      });
    });
    if (options.add_special_tokens) tokens.insert(tokens.end(), after_.begin(), after_.end());
    return tokens;
  }

 private:
  bool needs_utf8() const {
    return !words_.is_byte_level() || !words_.changes_nothing() || adds_mark_ || marks_spaces_;
  }

  std::string normalize(std::string_view text) const {
    std::string result = marks_spaces_ ? replace_all(text, " ", kSpaceMark) : std::string(text);
    if (adds_mark_) result.insert(0, kSpaceMark);
    return result;
  }

  void read_normalizer(const Json& normalizer) {
    const std::string& type = normalizer.at("type").text();
    if (type == "Sequence") {
      for (const Json& step : normalizer.at("normalizers").items()) read_normalizer(step);
    } else if (type == "Prepend" && !adds_mark_) {
      require_setting(normalizer, "prepend", {"\"\u2581\""});
      adds_mark_ = true;
    } else if (type == "Replace") {
      require_setting(normalizer, "pattern", {R"({"String":" "})"});
      require_setting(normalizer, "content", {"\"\u2581\""});
      marks_spaces_ = true;
    } else {
      fail("Tessera does not implement the normalizer '{:.60}'", type);
    }
  }

  void read_added(const Json& entry) {
    const std::string& text = entry.at("content").text();
    at_place(fmt::format("the added token '{:.60}'", text), [&] {
      for (const char* option : {"single_word", "lstrip", "rstrip"}) {
        require_setting(entry, option, {"false"});
      }
    });
    const Token token = pairs_.define(entry.at("id"), text);
    if (flag_or(entry, "normalized", false)) {
      normalized_.add(normalize(text), token);
    } else {
      raw_.add(text, token);
    }
  }

  void read_frame(const Json& processor) {
    const std::string& type = processor.at("type").text();
    if (type == "Sequence") {
      for (const Json& step : processor.at("processors").items()) read_frame(step);
    } else if (type == "TemplateProcessing" && before_.empty() && after_.empty()) {
      std::vector<Token>* side = &before_;
      for (const Json& part : processor.at("single").items()) {
        if (part.find("Sequence") != nullptr) {
          side = &after_;
          continue;
        }
        const std::string& name = part.at("SpecialToken").at("id").text();
        for (const Json& id : processor.at("special_tokens").at(name).at("ids").items()) {
          if (id.integer() < 0 || id.integer() >= std::ssize(pieces())) id.refuse("known tokens");
          side->push_back(static_cast<Token>(id.integer()));
        }
      }
    } else if (type != "ByteLevel") {  // Which changes only offsets.
      fail("Tessera does not implement the post-processor '{:.60}'", type);
    }
  }

  WordSplitter words_;
  BytePairs pairs_;
  bool adds_mark_ = false;
  bool marks_spaces_ = false;
  // Found before the text is normalized, and after.
  AddedTokens raw_;
  AddedTokens normalized_;
  std::vector<Token> before_;
  std::vector<Token> after_;
};

Tokenizer::Tokenizer(std::shared_ptr<const Pipeline> pipeline, Files files)
    : pipeline_(std::move(pipeline)), files_(std::make_shared<Files>(std::move(files))) {}

Tokenizer::Tokenizer(const std::string& folder) {
  require(is_in(folder),
          "'{}' has no tokenizer: neither tokenizer.json nor vocab.json and merges.txt", folder);
  const bool is_one_file = has_file(folder, "tokenizer.json");
  const std::string place = is_one_file ? folder + "/tokenizer.json" : folder;
  const Json description = is_one_file ? read_json_file(place) : read_older_files(folder);
  pipeline_ = at_place(place, [&] { return std::make_shared<const Pipeline>(description); });
  Files files;
  for (const char* name : kFileNames) {
    if (has_file(folder, name)) {
      files[name] = File(folder + '/' + name, "rb").read_rest();
    }
  }
  files_ = std::make_shared<Files>(std::move(files));
}

Tokenizer Tokenizer::parse(std::string_view json) {
  return {std::make_shared<const Pipeline>(parse_json(json)),
          {{"tokenizer.json", std::string(json)},
           {"tokenizer_config.json", R"({"tokenizer_class": "PreTrainedTokenizerFast"})"}}};
}

Tokenizer Tokenizer::bytes() {
  Json vocabulary = Json::object();
  for (int byte = 0; byte < 256; ++byte) vocabulary.add(name_of_byte(byte), byte);
  return parse(to_string(byte_level(vocabulary, Json::list(), Json::list(), false, false)));
}

bool Tokenizer::is_in(const std::string& folder) {
  return has_file(folder, "tokenizer.json") ||
         (has_file(folder, "vocab.json") && has_file(folder, "merges.txt"));
}

std::int64_t Tokenizer::size() const { return std::ssize(pipeline_->pieces()); }

bool Tokenizer::is_bytes() const { return pipeline_->is_bytes(); }

std::vector<Token> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  return pipeline_->encode(text, options);
}

std::string_view Tokenizer::piece(Token token) const {
  return token >= 0 && token < size() ? pipeline_->pieces()[token] : std::string_view();
}

std::string Tokenizer::decode(std::span<const Token> tokens) const {
  std::string text;
  for (const Token token : tokens) text += piece(token);
  if (pipeline_->adds_space() && text.starts_with(' ')) text.erase(0, 1);
  return text;
}

void Tokenizer::save(const std::string& folder) const {
  for (const char* name : kFileNames) {
    const std::string path = folder + '/' + name;
    if (const auto found = files_->find(name); found != files_->end()) {
      replace_file(path, found->second);
    } else if (!this_process.dry_run) {
      std::filesystem::remove(path);
    }
  }
}

std::string read_text(const std::string& path) {
  return replace_all(read_text_file(path, INT64_MAX), "\r\n", "\n");
}

}  // namespace tessera
