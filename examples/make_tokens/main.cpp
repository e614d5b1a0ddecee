// Tokenizes a text once, into a file that train_gpt and llm.c read as they need it:
//
//   make_tokens gpt2/ book.txt book.bin
#include <tessera/error.h>
#include <tessera/io/token_file.h>
#include <tessera/run.h>

#include <filesystem>

namespace ts = tessera;

int main(int argc, char** argv) {
  return ts::run(argc, argv, [&] {
    ts::require(argc == 4, "usage: make_tokens MODEL_FOLDER TEXT_FILE TOKEN_FILE");
    std::error_code absent;
    ts::require(!std::filesystem::equivalent(argv[2], argv[3], absent),
                "the tokens would overwrite the text '{}'", argv[2]);
    const ts::Tokenizer tokenizer(argv[1]);
    const std::vector<ts::Token> tokens = tokenizer.encode(ts::read_text(argv[2]));
    if (ts::rank() == 0) ts::write_token_file(argv[3], tokens, tokenizer.size());
    ts::println("Wrote {} tokens to '{}'.", tokens.size(), argv[3]);
  });
}
