#include <tessera/io/npy.h>

#include "tests/support/shared_folder.h"
#include "tests/support/tensors.h"

namespace tessera::test {
namespace {

using namespace std::string_literals;

std::string npy(const std::string& header, const std::string& data, char version = 1) {
  const std::uint32_t length = header.size();
  return "\x93NUMPY"s + version + '\0' +
         std::string(reinterpret_cast<const char*>(&length), version == 1 ? 2 : 4) + header + data;
}

std::string header(const char* descr, const char* shape, const char* fortran = "False") {
  return fmt::format("{{'descr': {}, 'fortran_order': {}, 'shape': {}, }}  \n", descr, fortran,
                     shape);
}

TEST_CASE("a .npy file written under any layout is read under any other") {
  const SharedFolder folder;
  for (int seed = 0; seed < 30; ++seed) {
    Arbitrary any(seed);
    const DType dtype = kDTypes[seed % std::size(kDTypes)];
    const Tensor whole = any.small_integers(any.shape(), i64).to(dtype);
    const bool sums = dtype != boolean && dtype != u8;
    const Layout from = any.layout(any.mesh(), whole.shape(), sums);
    const Layout to = any.layout(any.mesh(), whole.shape(), sums);
    CAPTURE(seed, from, to);
    save_npy(folder.path("a.npy"), place(whole, from));
    CHECK_SAME(load_npy(folder.path("a.npy"), to), dtype == bf16 ? whole.to(f32) : whole);
  }
}

TEST_CASE("a .npy file has the bytes that NumPy would write") {
  const Scratch scratch;
  save_npy(scratch.path("a"), tensor({1, 258}, {.dtype = i16}));
  const std::string dict = "{'descr': '<i2', 'fortran_order': False, 'shape': (2,), }";
  CHECK(scratch.read("a") == npy(fmt::format("{:117}\n", dict), "\1\0\2\1"s));
}

TEST_CASE("every version, order and byte order of .npy gives the same values") {
  const SharedFolder folder;
  const Layout layout(line_mesh(), {Shard(GENERATE(0, 1))});
  const auto holds = [&](const std::string& bytes, DType dtype) {
    CHECK_SAME(load_npy(folder.write("a", bytes), layout),
               tensor({{1, 2, 3}, {4, 5, 6}}, {.dtype = dtype}));
  };
  holds(npy(header("'|u1'", "(2, 3)"), "\1\2\3\4\5\6", 2), u8);
  holds(npy(header("'|i1'", "(2L, 3L)", "True"), "\1\4\2\5\3\6", 3), i8);
  holds(npy(header("'>i2'", "(2, 3)", "True"), "\0\1\0\4\0\2\0\5\0\3\0\6"s), i16);
  holds(npy(R"({"shape":(2,3),"fortran_order":False,"descr":"<u2"})", "\1\0\2\0\3\0\4\0\5\0\6\0"s),
        i32);
  const auto one = [&](const char* descr, const std::string& data) {
    return load_npy(folder.write("a", npy(header(descr, "()"), data))).item<double>();
  };
  CHECK(one("'>u4'", "\xFF\xFF\xFF\xFE") == 4294967294.0);
  CHECK(one("'>f8'", "\x3F\xF8\0\0\0\0\0\0"s) == 1.5);
}

TEST_CASE("a .npy file that cannot be loaded is refused with the cause") {
  const Scratch scratch;
  const auto refuses = [&](const std::string& bytes, const std::string& cause) {
    CHECK_THROWS_WITH(load_npy(scratch.write("bad", bytes)), Mentions(cause) && Mentions("/bad"));
  };
  refuses("", "does not start with");
  refuses("PK\3\4", ".npz");
  refuses("\x93NUMPY\1", "only 7 bytes");
  refuses(npy("{}  ", "", 4), "version 4");
  refuses("\x93NUMPY\2\0\xFF\xFF\xFF\xFF"s, "the limit is");
  refuses(npy(header("'|u1'", "(1,)"), "").substr(0, 20), "has only 20");
  refuses(npy("{'descr': '|u1'}", ""), "'fortran_order' is missing");
  refuses(npy(header("'|O'", "(1,)"), "x"), "Python objects");
  refuses(npy(header("[('x', '<f4')]", "(1,)"), "x"), "records");
  refuses(npy(header("'<c8'", "(1,)"), "x"), "'<c8'");
  refuses(npy(header("'|u1'", "(-1,)"), "x"), "at least 0");
  refuses(npy(header("'<f8'", "(4294967296, 4294967296)"), ""), "more than 2^56");
  refuses(npy(header("'<f8'", "(1000000000000,)"), "x"), "cut short");
  refuses(npy(header("'|u1'", "(1,)"), "xx"), "several arrays");
  refuses(npy(header("'|b1'", "(1,)"), "x"), "neither 0 nor 1");
}

}  // namespace
}  // namespace tessera::test
