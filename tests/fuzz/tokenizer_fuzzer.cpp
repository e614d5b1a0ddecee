// The input is a text, and then the files of the tokenizer that encodes it.
#include <tessera/io/tokenizer.h>

#include <algorithm>

#include "tests/fuzz/folder.h"
#include "tests/fuzz/fuzz.h"

namespace tessera {

void fuzz::read(std::string_view input) {
  static const test::Scratch scratch;
  const std::string_view text = take_part(input);
  write_parts(
      scratch,
      {"tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json", "tokenizer_config.json"},
      input);
  const Tokenizer tokenizer(scratch.path("."));
  const std::vector<Token> tokens = tokenizer.encode(text);
  law("the tokens are in the vocabulary", [&] {
    return std::all_of(tokens.begin(), tokens.end(),
                       [&](Token token) { return token >= 0 && token < tokenizer.size(); });
  });
  tokenizer.decode(tokens);
}

}  // namespace tessera
