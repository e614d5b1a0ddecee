// How checkpoints come and go in their folder.
#include <tessera/io/checkpoint.h>
#include <tessera/io/npy.h>
#include <tessera/stream.h>
#include <unistd.h>

#include "src/io/paths.h"
#include "src/layout/process.h"
#include "tests/files/limits.h"
#include "tests/support/layouts.h"
#include "tests/support/shared_folder.h"

namespace tessera::test {
namespace {

using Names = std::vector<std::string>;

State some_state() { return State().add("x", ones({4000}, {line_mesh(), {Shard(0)}})); }

Names names_in(const SharedFolder& folder) {
  Names names = io::names_in(folder.path());
  std::erase(names, ".tessera-lock");
  barrier();
  return names;
}

TEST_CASE("a checkpoint appears with no further call") {
  const SharedFolder folder;
  Checkpoints checkpoints(folder.path());
  CHECK_FALSE(checkpoints.resume(some_state()));
  checkpoints.save(3, some_state());
  for (int tries = 0; tries < 30000 && !io::exists(folder.path("step-00000003")); ++tries) {
    usleep(2000);
  }
  CHECK_NOTHROW(Checkpoint(folder.path()).verify());
}

TEST_CASE("the newest checkpoints are kept, and so is all that a save did not make") {
  const SharedFolder folder;
  SharedFolder::once([&] {
    for (const char* name : {"step-00000000", "step-best", ".saving-00000000000000ab"}) {
      io::make_folder(folder.path(name));
    }
  });
  folder.write("step-00000000/notes", "");
  folder.write("step-best/manifest", "");
  folder.write(".saving-00000000000000ab/rank-00001.bin.partial", "left by a crash");
  Checkpoints checkpoints(folder.path());
  CHECK(names_in(folder) == Names{"step-00000000", "step-best"});
  CHECK_FALSE(checkpoints.latest());

  checkpoints.save(1, some_state());
  checkpoints.wait();
  folder.write("step-00000001/keep this", "");
  for (const int step : {2, 3, 4, 4}) checkpoints.save(step, some_state());
  CHECK(checkpoints.latest()->path() == folder.path("step-00000004.1"));
  CHECK_THROWS_WITH(checkpoints.save(3, some_state()), Mentions("step 3 comes before"));
  CHECK(names_in(folder) ==
        Names{"step-00000000", "step-00000001", "step-00000003", "step-00000004.1", "step-best"});
  CHECK_NOTHROW(Checkpoint(folder.path("step-00000001")).verify());
  CHECK_THROWS_WITH(Checkpoints(folder.path("step-00000003")), Mentions("a checkpoint itself"));
}

TEST_CASE("a save that fails on one rank fails on all, leaves nothing and loses nothing") {
  const SharedFolder folder;
  const int unlucky = GENERATE(0, world_size() - 1);
  auto checkpoints = std::make_unique<Checkpoints>(folder.path(), CheckpointsOptions{.keep = 1});
  checkpoints->save(1, some_state());
  checkpoints->wait();
  {
    const FileSizeLimit limit(rank() == unlucky ? 2000 : RLIM_INFINITY);
    checkpoints->save(2, some_state());
    CHECK_THROWS_WITH(checkpoints->save(3, some_state()), Mentions("step 2 was not saved"));
    CHECK(names_in(folder) == Names{"step-00000001"});
    checkpoints->save(2, some_state());
    CHECK_THROWS_WITH(delete checkpoints.release(), Mentions("File too large"));
  }
  CHECK(names_in(folder) == Names{"step-00000001"});
  CHECK(Checkpoints(folder.path()).resume(some_state()) == 1);
}

TEST_CASE("a kernel's bad data is not saved") {
  const SharedFolder folder;
  Checkpoints checkpoints(folder.path());
  const Tensor rows = embedding(tensor({7}), ones({4, 2}, {line_mesh(), {Shard(0)}}));
  CHECK_THROWS_WITH(checkpoints.save(1, State().add("rows", rows)), Mentions("out of range"));
  CHECK(names_in(folder).empty());
}

TEST_CASE("a dry run writes nothing, and counts the memory of a save") {
  const Scratch scratch;
  this_process.dry_run = true;
  CHECK_NOTHROW([&] {
    const Tensor x = ones({world_size(), 1 << 28}, {line_mesh(), {Shard(0)}});
    Checkpoints checkpoints(scratch.path("run"));
    CHECK_FALSE(checkpoints.resume(State().add("x", x)));
    CHECK(extra_memory_of([&] { checkpoints.save(1, State().add("x", x)); }) >= 1 << 30);
    save_npy(scratch.path("x"), x);
  }());
  this_process.dry_run = false;
  CHECK(io::names_in(scratch.path("")).empty());
}

TEST_CASE("saving and loading keep their place among a stream's work") {
  const SharedFolder folder;
  const Stream stream;
  const StreamScope scope(stream);
  const Layout rows(line_mesh(), {Shard(0)});
  const Tensor x = zeros({600, 600}, rows);
  const auto count_up = [&] {
    for (int i = 0; i < 20; ++i) x.copy_(x + 1);
  };
  Checkpoints checkpoints(folder.path());
  count_up();
  checkpoints.save(1, State().add("x", x));
  count_up();
  checkpoints.resume(State().add("x", x));
  count_up();
  save_npy(folder.path("x"), transpose(x, 0, 1));
  CHECK(all(eq(load_npy(folder.path("x"), rows, {f64}), 40)).item<bool>());
}

TEST_CASE("a folder has one writer at a time") {
  if (world_size() != 3) return;
  const SharedFolder folder;
  const Checkpoints first(folder.path());
  CHECK_THROWS_WITH(Checkpoints(folder.path()), Mentions("another job is saving"));
}

}  // namespace
}  // namespace tessera::test
