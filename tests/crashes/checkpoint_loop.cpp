// checkpoint_loop FOLDER LAST_STEP: resumes, checks what it loaded, and saves at every step. It
// spends nearly all its time saving and pruning, so that is where a kill finds it.
#include <tessera/io/checkpoint.h>
#include <tessera/tessera.h>

namespace ts = tessera;

int main(int argc, char** argv) {
  return ts::run(argc, argv, [&] {
    ts::require(argc == 3, "usage: checkpoint_loop FOLDER LAST_STEP");
    const ts::Layout rows(ts::Mesh({{"x", ts::world_size()}}), {ts::Shard(0)});
    const ts::Tensor start = ts::arange(1 << 17, rows), values = start.clone();
    std::int64_t step = 0;
    const ts::State state = ts::State().add("values", values).add("step", &step);

    ts::Checkpoints checkpoints(argv[1], {.keep = 1});
    const std::int64_t resumed = checkpoints.resume(state).value_or(0);
    ts::require(step == resumed && ts::all(ts::eq(values, start + step)).item<bool>(),
                "step {} came back wrong", resumed);
    ts::println("resumed {}", step);
    while (step < std::atoll(argv[2])) {
      values.copy_(values + 1);
      checkpoints.save(++step, state);
      ts::println("finished {}", step - 1);
    }
  });
}
