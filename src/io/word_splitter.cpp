#include "src/io/word_splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>

#include "src/io/byte_pairs.h"
#include "src/io/settings.h"

namespace tessera::bpe {
namespace {

constexpr std::size_t kMostSteps = 64;
constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

PCRE2_SPTR units_of(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message = {};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// The files are written for Oniguruma, whose `\s` leaves out U+180E as Unicode does.
std::string for_pcre2(std::string_view expression) {
  require(expression.find("&&") == std::string_view::npos,
          "the pattern '{:.200}' intersects classes, which Tessera does not implement", expression);
  std::string result;
  while (!expression.empty()) {
    const std::string_view next = expression.substr(0, expression[0] == '\\' ? 2 : 1);
    result += next == R"(\s)"   ? R"(\p{White_Space})"
              : next == R"(\S)" ? R"(\P{White_Space})"
                                : next;
    expression.remove_prefix(next.size());
  }
  return result;
}

auto new_match() {
  return std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)>(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
}

std::shared_ptr<const Pattern> pattern_if(bool wanted, std::string_view expression) {
  return wanted ? std::make_shared<const Pattern>(expression) : nullptr;
}

}  // namespace

Pattern::Pattern(std::string_view expression) {
  const std::string text = for_pcre2(expression);
  int error = 0;
  PCRE2_SIZE place = 0;
  pcre2_code* code = pcre2_compile(
      units_of(text), text.size(),
      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &place, nullptr);
  if (code == nullptr) fail("cannot use the pattern '{:.200}': {}", expression, describe(error));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Where it cannot, PCRE2 interprets.
}

void Pattern::split(std::string_view text, const TextSink& take) const {
  const auto match = new_match();
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  for (std::size_t done = 0; done < text.size();) {
    const int outcome =
        pcre2_match(static_cast<const pcre2_code*>(code_.get()), units_of(text), text.size(), done,
                    PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
    if (outcome == PCRE2_ERROR_NOMATCH) return take(text.substr(done));
    if (outcome < 0) fail("the tokenizer's pattern cannot split this text: {}", describe(outcome));
    require(done <= bounds[0] && bounds[0] < bounds[1], "the tokenizer's pattern matches no text");
    if (bounds[0] > done) take(text.substr(done, bounds[0] - done));
    take(text.substr(bounds[0], bounds[1] - bounds[0]));
    done = bounds[1];
  }
}

void Pattern::require_utf8(std::string_view text) {
  if (text.empty()) return;
  static const Pattern anything("");
  const auto match = new_match();
  if (pcre2_match(static_cast<const pcre2_code*>(anything.code_.get()), units_of(text), text.size(),
                  0, 0, match.get(), nullptr) >= 0) {
    return;
  }
  const std::size_t place = pcre2_get_startchar(match.get());
  fail("the text is not UTF-8: line {} has a stray byte {:#04x}. Save it as UTF-8",
       std::count(text.begin(), text.begin() + place, '\n') + 1, text[place] & 0xff);
}

WordSplitter::WordSplitter(const Json* description) {
  if (description != nullptr) add(*description);
}

void WordSplitter::add(const Json& description) {
  const std::string& type = description.at("type").text();
  require(!is_byte_level_, "Tessera does not implement a '{:.60}' after 'ByteLevel'", type);
  require(steps_.size() < kMostSteps, "there are more than {} pre-tokenizers", kMostSteps);
  if (type == "Sequence") {
    for (const Json& step : description.at("pretokenizers").items()) add(step);
  } else if (type == "ByteLevel") {
    is_byte_level_ = true;
    const Step step = {
        .prefix = flag_or(description, "add_prefix_space", true) ? Prefix::always : Prefix::never,
        .pattern = pattern_if(flag_or(description, "use_regex", true), kGpt2Words)};
    if (step.pattern || step.prefix != Prefix::never) steps_.push_back(step);
  } else if (type == "Digits") {
    const bool is_single = flag_or(description, "individual_digits", false);
    steps_.push_back({.pattern = std::make_shared<Pattern>(is_single ? R"(\p{N})" : R"(\p{N}+)")});
  } else if (type == "Split") {
    require_setting(description, "behavior", {R"("Isolated")"});
    require_setting(description, "invert", {"false"});
    steps_.push_back(
        {.pattern = std::make_shared<Pattern>(description.at("pattern").at("Regex").text())});
  } else if (type == "Metaspace") {
    add_metaspace(description);
  } else {
    fail("Tessera does not implement the pre-tokenizer '{:.60}'", type);
  }
}

void WordSplitter::add_metaspace(const Json& description) {
  require_setting(description, "replacement", {"\"\u2581\""});
  require_setting(description, "prepend_scheme", {R"("always")", R"("first")", R"("never")"});
  const Json* scheme = find_setting(description, "prepend_scheme");
  Prefix prefix = flag_or(description, "add_prefix_space", true) ? Prefix::always : Prefix::never;
  if (scheme && scheme->text() == "first") prefix = Prefix::first;
  if (scheme && scheme->text() == "never") prefix = Prefix::never;
  steps_.push_back(
      {kSpaceMark, prefix, pattern_if(flag_or(description, "split", true), "\u2581[^\u2581]*")});
}

bool WordSplitter::adds_space() const {
  return std::any_of(steps_.begin(), steps_.end(),
                     [](const Step& step) { return step.prefix != Prefix::never; });
}

void WordSplitter::split_from(std::size_t index, std::string_view text, bool is_first,
                              const TextSink& take) const {
  if (index == steps_.size()) return take(text);
  const Step& step = steps_[index];
  std::string changed;
  if (step.space != " ") text = changed = replace_all(text, " ", step.space);
  const bool is_due = step.prefix == Prefix::always || (step.prefix == Prefix::first && is_first);
  if (is_due && !text.starts_with(step.space)) {
    text = changed = std::string(step.space).append(text);
  }
  if (!step.pattern) return split_from(index + 1, text, is_first, take);
  step.pattern->split(text, [&](std::string_view part) {
    split_from(index + 1, part, is_first && part.data() == text.data(), take);
  });
}

}  // namespace tessera::bpe
