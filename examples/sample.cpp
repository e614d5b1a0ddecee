// A first program, for four ranks: mpirun -n 4 ./sample
#include <tessera/tessera.h>

namespace ts = tessera;

int main(int argc, char** argv) {
  // `run` starts and ends MPI. If any rank throws, the whole job stops with that message.
  return ts::run(argc, argv, [] {
    const ts::Mesh mesh({{"dp", 2}, {"tp", 2}});

    // Each rank makes a quarter of the logits: half of the rows, and half of the vocabulary.
    const ts::Tensor logits = ts::randn({64, 50257}, {mesh, {ts::Shard(0), ts::Shard(1)}});
    // Both ops work along the split dimension, yet the ranks swap only a few numbers for each row.
    const auto [values, indices] = ts::topk(ts::softmax(logits, -1), 5);

    // One rank of each pair holds the 3 and the other the 4. Their norm is 5 all the same.
    const ts::Tensor x =
        ts::distribute(ts::tensor({3.0f, 4.0f}), {mesh, {ts::Replicate(), ts::Shard(0)}});
    const float six = (ts::vector_norm(x) + 1).item<float>();

    // Every rank takes part in reading the values, and one prints them.
    ts::println("{} {} {}", six, ts::sum(values).item<float>(), indices.layout());
  });
}
