#include "tests/support/files.h"

#include "src/io/safetensors.h"
#include "tests/support/catch.h"

namespace tessera::test {
namespace {

std::string safetensors(std::string_view header, std::string_view data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length))
      .append(header)
      .append(data);
}

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape,
                  std::string_view offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":{}}})", name, dtype, shape,
                     offsets);
}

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

TEST_CASE("safetensors are read unaligned, in any order, also when 0-d or empty") {
  const Scratch scratch;
  const SafetensorsFile file(scratch.write(
      "a", safetensors(fmt::format(R"({{"__metadata__":{{"format":"pt"}},{},{},{}}}  )",
                                   entry("pair", "I16", "[1,2]", "[1,5]"),
                                   entry("none", "F32", "[0,3]", "[1,1]"),
                                   entry("flag", "BOOL", "[]", "[0,1]")),
                       "\x01\x02\x01\xFF\xFF")));
  CHECK(file.entries().size() == 3);
  CHECK(file.load("pair").to_vector<int>() == std::vector{258, -1});
  CHECK(file.load("none").shape() == Shape{0, 3});
  CHECK(file.load("flag").item<bool>());
  CHECK_THROWS_WITH(file.load("pear"), Mentions("did you mean 'pair'"));
}

TEST_CASE("a damaged safetensors file is refused with the cause") {
  const Scratch scratch;
  const auto refuses = [&](const std::string& bytes, const std::string& cause) {
    CHECK_THROWS_WITH(SafetensorsFile(scratch.write("bad", bytes)).load("a"),
                      Mentions(cause) && Mentions("/bad"));
  };
  const auto with = [](const std::string& entries) {
    return safetensors('{' + entries + '}', "\x02....");
  };
  refuses("abc", "only 3 bytes");
  refuses(std::string(9, '\xFF'), "the limit is");
  refuses(safetensors("{}", "").substr(0, 9), "header ends at byte 10");
  refuses(safetensors("[]", ""), "does not start with");
  refuses(with("1"), "bad JSON");
  refuses(with(R"("a":{"dtype":"U8"})"), "'shape' is missing");
  refuses(with(R"("__metadata__":{"step":1})"), "'step' should be a text");
  refuses(with(entry("a", "F8_E4M3", "[5]", "[0,5]")), "F8_E4M3");
  refuses(with(entry("a", "U8", "[-5]", "[0,5]")), "negative");
  refuses(with(entry("a", "F64", "[4294967296,4294967296]", "[0,0]")), "more than 2^56");
  refuses(with(entry("a", "U8", "[5]", "[5,0]")), "'data_offsets' should be");
  refuses(with(entry("a", "F32", "[5]", "[0,5]")), "takes 20 bytes");
  refuses(with(entry("a", "U8", "[6]", "[0,6]")), "cut short");
  refuses(with(entry("a", "U8", "[4]", "[0,4]")), "but 5 follow");
  refuses(with(entry("a", "U8", "[4]", "[1,5]")), "gap");
  refuses(with(entry("a", "U8", "[3]", "[0,3]") + ',' + entry("b", "U8", "[3]", "[2,5]")),
          "overlaps");
  refuses(with(entry("a", "U8", "[3]", "[0,3]") + ',' + entry("a", "U8", "[2]", "[3,5]")),
          "repeated");
  refuses(with(entry("a", "BOOL", "[5]", "[0,5]")), "neither 0 nor 1");
}

}  // namespace
}  // namespace tessera::test
