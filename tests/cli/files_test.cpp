#include "tests/support/files.h"

#include "tests/support/catch.h"

namespace tessera::test {
namespace {

TEST_CASE("JSON keeps the kinds of numbers, the order of keys and any text") {
  const std::string text = R"({"z":[2,2.0,true,null,9007199254740993],"a":"\"é\n","inf":"-inf"})";
  const Json json = parse_json(text);
  CHECK(to_string(json) == text);
  CHECK(json.at("inf").real() < -1e308);
  CHECK_THROWS_WITH(json.at("z").integers(), Mentions("'z' should be a whole number, but is 2.0"));
  CHECK_THROWS_WITH(parse_json(R"({"a":1,"a":2})"), Mentions("'a' is repeated"));
  CHECK_THROWS_WITH(parse_json("[1, x]"), Mentions("[1, x]\n      ^"));
  CHECK_THROWS_WITH(parse_json(std::string(100000, '[')), Mentions("nested"));
}

}  // namespace
}  // namespace tessera::test
