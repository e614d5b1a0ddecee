#include <tessera/error.h>
#include <tessera/run.h>

#include "tests/support/catch.h"

int main(int argc, char** argv) {
  return tessera::run(argc, argv, [&] {
    tessera::require(tessera::test::run_tests(argc, argv) == 0, "tests failed");
  });
}
