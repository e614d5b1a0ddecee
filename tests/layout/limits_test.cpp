#include <tessera/extend/schema.h>
#include <tessera/extend/spec.h>

#include "tests/support/catch.h"

using namespace tessera;
using test::Mentions;

namespace {

// `count` copies of `pattern`, each with its number in place of `{}`.
std::string numbered(std::string_view pattern, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += fmt::format(fmt::runtime(pattern), i);
  return text;
}

}  // namespace

TEST_CASE("notation is read up to its limits, and refused where it passes one") {
  const Mesh mesh = Mesh::imagined(parse_axes("2"));
  CHECK(parse_spec(mesh, "u8[" + numbered("1,", 11) + "72057594037927936]")->rank() == 12);
  CHECK_THROWS_WITH(parse_spec(mesh, "u8[72057594037927937]"), Mentions("2^56"));
  CHECK_THROWS_WITH(parse_spec(mesh, "u8[0,4294967296,4294967296]"), Mentions("2^56"));
  CHECK_THROWS_WITH(parse_spec(mesh, "u8[" + numbered("1,", 13)), Mentions("12 dimensions"));
  CHECK_THROWS_WITH(parse_spec(mesh, "u8[9]:S0[" + numbered("0:", 4)), Mentions("3 cut points"));
  CHECK_THROWS_WITH(parse_spec(mesh, std::string((16 << 20) + 1, ' ')), Mentions("the limit is"));
  CHECK_THROWS_WITH(parse_axes(numbered("1x", 32) + "1"), Mentions("32 axes"));
  CHECK_THROWS_WITH(Mesh::imagined(parse_axes("65536x65536")), Mentions("1048576 ranks"));
}

TEST_CASE("a schema has at most 256 parameters and 256 results") {
  const auto schema = [](int parameters, int results) {
    return parse_schema(fmt::format("f({}Tensor x) -> ({}Tensor)",
                                    numbered("int p{}, ", parameters - 1),
                                    numbered("Tensor, ", results - 1)));
  };
  CHECK(schema(256, 256).returns.size() == 256);
  CHECK_THROWS_WITH(schema(257, 1), Mentions("at most 256 parameters"));
  CHECK_THROWS_WITH(schema(1, 257), Mentions("at most 256 results"));
}

TEST_CASE("a default that no call could use is refused with the schema") {
  const std::string parameter =
      GENERATE("int n=99999999999999999999", "Scalar n=-99999999999999999999", "int[] n=[1,x]",
               "int[] n=[0.5]", "int[] n=[,]", "DType n=\"float\"");
  CHECK_THROWS_WITH(parse_schema(fmt::format("f(Tensor x, {}) -> Tensor", parameter)),
                    Mentions("this default does not suit 'n'"));
}
