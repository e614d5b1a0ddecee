// What a mode that only passes calls on adds to a small sharded op.
#include <tessera/extend.h>

#include <algorithm>
#include <chrono>

namespace ts = tessera;

namespace {

double nanoseconds_per_add(const ts::Tensor& x) {
  constexpr int kCalls = 20000;
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < kCalls; ++call) ts::add(x, x);
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start)
             .count() /
         kCalls;
}

double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  return ts::run(argc, argv, [] {
    const ts::Tensor x = ts::randn({16, 8}, {ts::Mesh({{"x", ts::world_size()}}), {ts::Shard(0)}});
    ts::Mode pass_through;
    std::vector<double> without;
    std::vector<double> with;
    for (int sample = 0; sample < 101; ++sample) {
      without.push_back(nanoseconds_per_add(x));
      const ts::ModeScope scope(pass_through);
      with.push_back(nanoseconds_per_add(x));
    }
    ts::println("add of f32[16,8]:S0: {:.0f} ns, and {:.0f} ns under a pass-through mode",
                median(without), median(with));
  });
}
