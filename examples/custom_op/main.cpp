// Checks the op of distance.cu and uses it, on any number of ranks: mpirun -n 4 ./custom_op
#include <tessera/extend.h>

namespace ts = tessera;

int main(int argc, char** argv) {
  return ts::run(argc, argv, [] {
    tessera_define_ops();
    const ts::Op& distance = ts::find_op("acme::distance");
    const ts::Mesh mesh({{"x", ts::world_size()}});
    ts::check_op(mesh, distance, ts::randn({5, 7}), ts::randn({7}));

    // With the columns split, the op sends nothing: its result is a pending sum.
    const ts::Tensor points = ts::ones({2, 1000}, {mesh, {ts::Shard(1)}});
    const ts::Tensor center = ts::full({1000}, 3.0, {mesh, {ts::Shard(0)}});
    const ts::CommStats before = ts::comm_stats();
    const ts::Tensor distances = distance(points, center);
    const ts::CommStats spent = ts::comm_stats() - before;
    ts::println("the mean is {:.0f}, from {} collectives in the op",
                ts::mean(distances).item<float>(), spent.collectives);
  });
}
