// A real run ends at the first placeholder, and a dry run goes through.
#include "acme_ops.h"
#include "other_ops.h"

namespace ts = tessera;

int main(int argc, char** argv) {
  return ts::run(argc, argv, [] {
    const ts::Mesh mesh({{"x", ts::world_size()}}, ts::Device::cpu);
    const ts::Tensor x = ts::ones({3}, {mesh, {ts::Shard(0)}});
    const ts::Tensor out = ts::zeros_like(x);
    acme::scale(x, {.by = 3, .out = out});
    ts::println("scaled: {:.0f} {:.0f}", ts::sum(acme::scale(x)).item<float>(),
                ts::sum(out).item<float>());

    const auto [values, indices] = acme::blend(x, 2, {}, {.dims = {0, 1}, .mode = "fast"});
    ts::println("placeholders: {} {} {}", indices.shape(),
                acme::gather_(x, 0, {values, x}, x).shape(), other::pieces(x).size());
  });
}
