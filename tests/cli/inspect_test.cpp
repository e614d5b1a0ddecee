#include <tessera/io/npy.h>
#include <tessera/io/safetensors.h>
#include <tessera/tessera.h>

#include "tests/cli/shell.h"

namespace tessera::test {
namespace {

TEST_CASE("inspect lists a checkpoint, and fails on a damaged one") {
  const Scratch scratch;
  const std::string folder = scratch.path("run é"), inspect = "tessera inspect '" + folder + "'";
  shell(fmt::format("mkdir '{0}' && cp -r '{1}/tests/files/fixtures/format-1' '{0}/step-00000012'",
                    folder, SOURCE_FOLDER));
  const Outcome sound = shell(inspect);
  CHECK(sound.status == 0);
  CHECK_THAT(sound.out, Mentions("step 12, format 1") && Mentions("S0,S1 on dp=2,tp=2") &&
                            Mentions("déjà vu") && Mentions("All checksums match"));

  const std::string name = "run é/step-00000012/rank-00001.bin";
  scratch.write(name, '!' + scratch.read(name).substr(1));
  const Outcome damaged = shell(inspect + " --json");
  CHECK(damaged.status == 1);
  CHECK_THAT(damaged.errors, Mentions("tensor 'matrix'") && Mentions(name));
  const Json json = parse_json(damaged.out);
  CHECK(json.at("variables").at("position").integer() == 1234);
  CHECK(json.at("tensors").items()[0].at("shape").integers() == Shape{5, 3});
  CHECK_THAT(json.at("damage").text(), Mentions("checksum"));
  CHECK(shell(inspect + " --no-check").status == 0);
  CHECK_THAT(shell(inspect + "/..").errors, Mentions("is not a checkpoint"));
}

TEST_CASE("inspect lists safetensors and .npy files") {
  const Scratch scratch;
  save_safetensors(scratch.path("a.safetensors"), {{"bell\a", ones({2, 3}, {bf16})}});
  save_npy(scratch.path("a.npy"), ones({4}));
  CHECK_THAT(shell("tessera inspect " + scratch.path("")).out,
             Mentions("bell\\u0007  bf16   [2,3]"));
  const Json json = parse_json(shell("tessera inspect --json " + scratch.path("a.npy")).out);
  CHECK(json.at("tensors").items()[0].at("stored_as").text() == "<f4");
}

}  // namespace
}  // namespace tessera::test
