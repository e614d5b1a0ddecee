#define CATCH_CONFIG_RUNNER
#include "tests/support/catch.h"

int tessera::test::run_tests(int argc, char** argv) { return Catch::Session().run(argc, argv); }
