#include <tessera/io/tokenizer.h>

#include <algorithm>
#include <random>

#include "src/io/byte_pairs.h"
#include "tests/support/catch.h"
#include "tests/support/files.h"

namespace tessera::test {
namespace {

using Texts = std::vector<std::string>;

const std::string kGpt2 = R"("pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false})";
const std::string kWholeText =
    R"({"type": "ByteLevel", "add_prefix_space": false, "use_regex": false})";

// `names`, and then what each merge makes.
Json vocabulary_of(Texts names, const Texts& merges) {
  for (const std::string& merge : merges) {
    const std::string name = bpe::replace_all(merge, " ", "");
    if (std::find(names.begin(), names.end(), name) == names.end()) names.push_back(name);
  }
  Json vocabulary = Json::object();
  for (const std::string& name : names) vocabulary.add(name, vocabulary.members().size());
  return vocabulary;
}

Texts byte_names(const Texts& more = {}) {
  Texts names;
  for (int byte = 0; byte < 256; ++byte) names.push_back(bpe::name_of_byte(byte));
  names.insert(names.end(), more.begin(), more.end());
  return names;
}

std::string file_of(const std::string& stages, const Texts& merges = {},
                    const Texts& names = byte_names(), const std::string& settings = "") {
  return fmt::format(R"({{{}, "model": {{{} "vocab": {}, "merges": {}}}}})", stages, settings,
                     vocabulary_of(names, merges), Json::list({merges.begin(), merges.end()}));
}

// The pieces of `text`, with bars between them.
std::string cut(const Tokenizer& tokenizer, std::string_view text) {
  std::string pieces;
  for (const Token token : tokenizer.encode(text)) pieces.append(tokenizer.piece(token)) += '|';
  return pieces;
}

TEST_CASE("tokens do not cross GPT-2's words") {
  const Texts merges = {"Ġ Ġ", "t '", "' s", "Ġ a", "a 1", "1 2", "Ċ Ċ", "Ã ©", "Ã© t"};
  const Tokenizer tokenizer = Tokenizer::parse(file_of(kGpt2, merges));
  CHECK(cut(tokenizer, "it's   a12") == "i|t|'s|  | a|12|");
  CHECK(cut(tokenizer, "ét\n\nb\n\n") == "ét|\n|\n|b|\n\n|");
  CHECK(tokenizer.encode("").empty());
  CHECK(tokenizer.piece(-1).empty());
  CHECK(tokenizer.piece(tokenizer.size()).empty());
  const std::string text = std::string("\0\x7f", 2) + "日本語 \u180e \U0001F600\t\r\n\u00ad";
  CHECK(tokenizer.decode(tokenizer.encode(text)) == text);
}

TEST_CASE("merging is by rank and then from the left, in words of any length") {
  std::mt19937 random(GENERATE(range(0, 20)));
  Texts known = {"a", "b", "c"}, merges;
  while (merges.size() < 12) {
    const std::string left = known[random() % known.size()], right = known[random() % known.size()];
    if (std::find(known.begin(), known.end(), left + right) != known.end()) continue;
    merges.push_back(left + ' ' + right);
    known.push_back(left + right);
  }
  std::string word, want = "|";
  for (int i = 0; i < 300; ++i) {
    word += known[random() % known.size()];
  }
  for (const char letter : word) want += {letter, '|'};
  for (const std::string& merge : merges) {
    const std::string pair = '|' + bpe::replace_all(merge, " ", "|") + '|';
    for (auto at = want.find(pair); at != std::string::npos; at = want.find(pair)) {
      want.erase(at + 1 + merge.find(' '), 1);
    }
  }
  CHECK('|' + cut(Tokenizer::parse(file_of(kGpt2, merges)), word) == want);
}

TEST_CASE("a word of a million bytes takes no quadratic time") {
  const Tokenizer tokenizer = Tokenizer::parse(file_of(kGpt2, {"a a", "aa aa", "Ġ Ġ"}));
  CHECK(tokenizer.encode(std::string(1 << 20, 'a')).size() == 1 << 18);
  CHECK(tokenizer.encode(std::string(1 << 20, ' ')).size() == 1 << 19);
}

TEST_CASE("pre-tokenizers in a sequence split in turn") {
  const auto after = [](const std::string& step) {
    const std::string stages = fmt::format(
        R"("pre_tokenizer": {{"type": "Sequence", "pretokenizers": [{}, {}]}})", step, kWholeText);
    return Tokenizer::parse(file_of(stages, {"1 1", "11 11", "11 1", "a a", "a 1"}));
  };
  CHECK(cut(after(R"({"type": "Digits", "individual_digits": true})"), "aa11a1") == "aa|1|1|a|1|");
  CHECK(cut(after(R"({"type": "Digits", "individual_digits": false})"), "a1111") == "a|1111|");
  CHECK(cut(after(R"({"type": "Split", "pattern": {"Regex": "\\p{N}{1,3}"}})"), "aa11111") ==
        "aa|111|11|");
}

TEST_CASE("added tokens are found whole, and a template frames the text") {
  const std::string stages = kGpt2 + R"(,
    "added_tokens": [{"id": 300, "content": "<s>"}, {"id": 301, "content": "<s>>"}],
    "post_processor": {"type": "Sequence", "processors": [{"type": "ByteLevel"},
      {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [300]}},
       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]}]})";
  const Tokenizer tokenizer =
      Tokenizer::parse(file_of(stages, {}, byte_names({"abc"}), R"("ignore_merges": true,)"));
  CHECK(cut(tokenizer, "abc<s>><s<s>abcd") == "<s>|abc|<s>>|<|s|<s>|a|b|c|d|");
  CHECK(tokenizer.encode("a", {.add_special_tokens = false}) == std::vector<Token>{'a'});
  CHECK(tokenizer.size() == 302);
}

TEST_CASE("a vocabulary of characters falls back on bytes") {
  Texts names = {"▁", "a", "b"};
  for (int byte = 0; byte < 256; ++byte) names.push_back(fmt::format("<0x{:02X}>", byte));
  const auto [stage, after_added] = GENERATE(table<std::string, std::string>(
      {{R"("normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
          {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})",
        "<s>| a|"},
       {R"("pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first", "split": false})",
        "<s>|a|"}}));
  const Tokenizer tokenizer =
      Tokenizer::parse(file_of(stage + R"(, "added_tokens": [{"id": 300, "content": "<s>"}])",
                               {"▁ a", "▁a b"}, names, R"("byte_fallback": true,)"));
  CHECK(cut(tokenizer, "ab é a") == " ab| |\xc3|\xa9| a|");
  CHECK(cut(tokenizer, "<s>a") == after_added);
  CHECK(tokenizer.decode(tokenizer.encode("ab é\n  a")) == "ab é\n  a");
}

TEST_CASE("text that is not UTF-8 is refused by its line, unless tokens are bytes") {
  const std::string latin = "one\ncaf\xe9 two";
  const Tokenizer words = Tokenizer::parse(file_of(kGpt2));
  CHECK_THROWS_WITH(words.encode(latin), Mentions("line 2") && Mentions("0xe9"));
  CHECK(!words.is_bytes());
  const Tokenizer bytes = Tokenizer::bytes();
  CHECK(bytes.is_bytes());
  CHECK(bytes.encode("a\xff") == std::vector<Token>{'a', 255});
  CHECK(bytes.decode(bytes.encode(latin)) == latin);
}

TEST_CASE("the older files, and files saved on Windows, give the same tokens") {
  const Scratch scratch;
  CHECK_THROWS_WITH(Tokenizer(scratch.path("")), Mentions("has no tokenizer"));
  const Texts merges = {"Ġ a", "# #"};
  const std::string mark = "\xEF\xBB\xBF";
  scratch.write("vocab.json",
                mark + to_string(vocabulary_of(byte_names({"<|endoftext|>"}), merges)));
  scratch.write("merges.txt", mark + "#version: 0.2\r\nĠ a\r\n# #\r\n");
  const std::string text = read_text(scratch.write("text", mark + "## a<|endoftext|>\r\n"));
  CHECK(cut(Tokenizer(scratch.path("")), text) == "##| a|<|endoftext|>|\n|");

  scratch.write("tokenizer.json", mark + file_of(kGpt2, {"# #"}) + "\r\n");
  CHECK(cut(Tokenizer(scratch.path("")), "## a") == "##| |a|");
  Tokenizer::bytes().save(scratch.path(""));
  CHECK(Tokenizer(scratch.path("")).is_bytes());
  CHECK_THROWS(scratch.read("merges.txt"));
  CHECK_THROWS_WITH(read_text(scratch.write("text", "\xFF\xFEh")), Mentions("UTF-16"));
}

TEST_CASE("what is not implemented, or is damaged, is refused by name") {
  const auto [file, answer] = GENERATE(table<std::string, std::string>({
      {file_of(kGpt2 + R"(, "normalizer": {"type": "NFC"})"), "normalizer 'NFC'"},
      {file_of(R"("pre_tokenizer": {"type": "Whitespace"})"), "pre-tokenizer 'Whitespace'"},
      {file_of(R"("pre_tokenizer": {"type": "Split", "behavior": "Removed"})"), "'behavior'"},
      {file_of(R"("pre_tokenizer": {"type": "Split", "pattern": {"Regex": "("}})"), "pattern '('"},
      {file_of(R"("pre_tokenizer": null)"), "'byte_fallback'"},
      {file_of(kGpt2 + R"(, "post_processor": {"type": "BertProcessing"})"), "'BertProcessing'"},
      {file_of(kGpt2, {}, byte_names(), R"("type": "Unigram",)"), "Unigram"},
      {file_of(kGpt2, {}, byte_names(), R"("dropout": 0.1,)"), "'dropout'"},
      {file_of(kGpt2, {}, {"a"}, R"("unk_token": "a",)"), "'unk_token'"},
      {file_of(kGpt2, {"ab c"}), "merge 1 needs 'ab'"},
      {file_of(kGpt2, {"a b c"}), "pairs of tokens"},
      {file_of(kGpt2 + R"(, "added_tokens": [{"id": 1, "content": "x", "lstrip": true}])"),
       "lstrip"},
      {file_of(kGpt2 + R"(, "added_tokens": [{"id": 4000000000, "content": "x"}])"), "an id below"},
      {file_of(kGpt2).substr(0, 900), "bad JSON"},
  }));
  CHECK_THROWS_WITH(Tokenizer::parse(file), Mentions(answer));
}

}  // namespace
}  // namespace tessera::test
