#include "tests/support/catch.h"

int main(int argc, char** argv) { return tessera::test::run_tests(argc, argv); }
