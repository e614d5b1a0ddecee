// `--load` and `generate`, given what they must refuse. tests/package has what they accept.
#include "tests/cli/shell.h"

namespace tessera::test {
namespace {

std::string refusal_of(const std::string& command) {
  const Outcome outcome = shell(command);
  CAPTURE(command, outcome.errors);
  CHECK(outcome.status == 1);
  return outcome.errors;
}

TEST_CASE("a bad plugin gets a message that names it and the cause") {
  const Scratch scratch;
  const auto load = [](const std::string& path, const std::string& fault = "") {
    return refusal_of(fmt::format("FAULT={} tessera --load '{}' ops", fault, path));
  };
  CHECK_THAT(load(scratch.path("none.so")), Mentions("none.so") && Mentions("No such file"));
  CHECK_THAT(load(scratch.write("text.so", "hello")), Mentions("not a shared library"));
  const std::string whole = File(FAULTY_PLUGIN, "rb").read_rest();
  CHECK_THAT(load(scratch.write("half.so", whole.substr(0, whole.size() / 2))),
             Mentions("cut short"));
  CHECK_THAT(load(LIBRARY), Mentions("TESSERA_PLUGIN"));
  CHECK_THAT(load(FAULTY_PLUGIN, "schema"),
             Mentions("did you mean 'Tensor'?") && Mentions("faulty_plugin.cpp"));
  CHECK_THAT(load(FAULTY_PLUGIN, "global"),
             Mentions("global variables") && Mentions("did you mean 'Tensor'?"));
  CHECK_THAT(load(FAULTY_PLUGIN, "number"), Mentions("not a std::exception"));
  CHECK_THAT(refusal_of("launch 2 tessera verify cases.jsonl --load none.so"),
             Mentions("plugin 'none.so'"));
}

TEST_CASE("a bad manifest gets its file, line and cause, and nothing is written") {
  const auto generate = [](const std::string& manifest) {
    const Scratch scratch;
    std::string errors =
        refusal_of(fmt::format("tessera generate '{0}' --output '{1}' --kernels '{1}'",
                               scratch.write("ops.txt", manifest), scratch.path("made")));
    CHECK(shell(fmt::format("test -e '{}'", scratch.path("made"))).status == 1);
    return errors;
  };
  const std::string good = "# Ours.\r\n\r\na::one(Tensor x) -> Tensor\r\n";
  for (const auto& [line, cause] : std::initializer_list<std::pair<std::string, std::string>>{
           {"a::two(Tensr x) -> Tensor", "did you mean 'Tensor'?"},
           {"a::two(Tensor x,", "missing type"},
           {"two(Tensor x) -> Tensor", "needs a namespace"},
           {"a::one(Tensor y) -> Tensor", "declared at ops.txt:3"},
           {"a::two(Tensor x, int new) -> Tensor", "keyword of C++"},
           {"a::two(Tensor x, Tensor out) -> Tensor", "needs the name 'out'"},
           {"a::two(Tensor x, DType to=\"f33\") -> Tensor", "unknown dtype"},
           {"a::op_one(Tensor x) -> Tensor", "'a::op_one', which is taken"}}) {
    CHECK_THAT(generate(good + line), Mentions("ops.txt:4: ") && Mentions(cause));
  }
  CHECK_THAT(generate("# Nothing yet.\n"), Mentions("declares no op"));
}

}  // namespace
}  // namespace tessera::test
