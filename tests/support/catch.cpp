#define CATCH_CONFIG_RUNNER
#include "tests/support/catch.h"

int tessera::test::run_tests(int argc, char** argv) {
  Catch::Session session;
#if __has_include(<catch2/catch_all.hpp>)
  // Each rank would draw a seed of its own, and from it an order of the tests.
  session.configData().runOrder = Catch::TestRunOrder::Declared;
  session.configData().rngSeed = 0;
#endif
  return session.run(argc, argv);
}
