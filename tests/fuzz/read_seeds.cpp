// Stands in for libFuzzer. Every seed must be accepted, since one that its format has left behind
// would keep the fuzzer at the parser's first check.
#include "src/io/file.h"
#include "tests/fuzz/fuzz.h"

int main(int argc, char** argv) {
  using namespace tessera;
  require(argc > 1, "name the seeds to read");
  for (int i = 1; i < argc; ++i) {
    at_place(argv[i], [&] { fuzz::read(File(argv[i], "rb").read_rest()); });
  }
}
