#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "src/layout/json.h"

namespace tessera::bpe {

using TextSink = std::function<void(std::string_view)>;

// A regular expression over UTF-8, in the dialect of tokenizer.json.
class Pattern {
 public:
  explicit Pattern(std::string_view expression);

  // Passes on the matches and what lies between them, in order. `text` is valid UTF-8.
  void split(std::string_view text, const TextSink& take) const;
  // Throws, naming the line and the byte, unless `text` is valid UTF-8.
  static void require_utf8(std::string_view text);

 private:
  std::shared_ptr<void> code_;
};

// Cuts text into the words that no token crosses: the `pre_tokenizer` of a tokenizer.json.
class WordSplitter {
 public:
  // Null leaves text whole.
  explicit WordSplitter(const Json* description);

  bool is_byte_level() const { return is_byte_level_; }
  bool changes_nothing() const { return steps_.empty(); }
  // Whether a text that starts with no space is given one.
  bool adds_space() const;

  // `is_first` says that nothing comes before `text`.
  void split(std::string_view text, bool is_first, const TextSink& take) const {
    split_from(0, text, is_first, take);
  }

 private:
  enum class Prefix { never, first, always };
  // Replaces spaces by `space`, puts one in front, and then splits.
  struct Step {
    std::string_view space = " ";
    Prefix prefix = Prefix::never;
    std::shared_ptr<const Pattern> pattern = {};
  };

  void add(const Json& description);
  void add_metaspace(const Json& description);
  void split_from(std::size_t index, std::string_view text, bool is_first,
                  const TextSink& take) const;

  std::vector<Step> steps_;
  bool is_byte_level_ = false;
};

}  // namespace tessera::bpe
