// Ops and their gradients on several streams. tests/streams has the ordering under ThreadSanitizer.
#include <tessera/stream.h>

#include <atomic>
#include <thread>

#include "tests/autograd/spy.h"

namespace tessera::test {
namespace {

const std::thread::id kMainThread = std::this_thread::get_id();
std::atomic<int> runs_on_workers = 0;

// A copy that reads its input late, so that any stream which does not wait for it is ahead.
const Op& late_copy() {
  static const Op& op =
      define_op({.schema = "streams::late_copy(Tensor input) -> Tensor",
                 .shapes =
                     [](const Arguments&, Rule& rule) {
                       rule.output(rule.input("input").shape, rule.input("input").dtype);
                     },
                 .cpu =
                     [](const Arguments&, LocalCall& call) {
                       if (std::this_thread::get_id() != kMainThread) ++runs_on_workers;
                       std::this_thread::sleep_for(std::chrono::milliseconds(2));
                       require(*call.input("input").data<float>() >= 0, "a negative value arrived");
                       copy(call.output(), call.input("input"));
                     },
                 .gradient = [](const Arguments&,
                                Backward& node) { node.set(0, late_copy()(node.grad())); }});
  return op;
}

Tensor on(const Stream& stream, const std::function<Tensor()>& work) {
  const StreamScope scope(stream);
  return work();
}

Tensor on_cpu(double value) { return full({64}, value, {.device = Device::cpu}); }

TEST_CASE("gradients run on their forward streams, and wait for each other") {
  const Stream first(Device::cpu), second(Device::cpu);
  runs_on_workers = 0;
  for (const double step : {1, 2, 3, 4}) {
    const Tensor w = on_cpu(step).requires_grad_();
    const Tensor a = on(first, [&] { return late_copy()(w * w); });
    const Tensor b = on(second, [&] { return late_copy()(a * 3 + w); });
    sum(a + b).backward();
    CHECK_SAME(w.grad(), on_cpu(8 * step + 1));
  }
  CHECK(runs_on_workers >= 4 * 4 - 1);
}

TEST_CASE("memory that a stream has yet to read is neither reused nor overwritten") {
  const Stream stream(Device::cpu);
  for (const double step : {1, 2, 3}) {
    Tensor freed = on_cpu(step);
    const Tensor of_freed = on(stream, [&] { return late_copy()(freed); });
    freed = {};
    const Tensor written = on_cpu(10 * step);
    const Tensor of_written = on(stream, [&] { return late_copy()(written); });
    written.fill_(0);
    CHECK_SAME(of_freed + of_written, on_cpu(11 * step));
  }
}

TEST_CASE("a kernel's error reaches whoever waits for its stream") {
  const Stream stream(Device::cpu);
  const StreamScope scope(stream);
  late_copy()(on_cpu(1));
  const Tensor result = late_copy()(on_cpu(-1));
  CHECK_THROWS_WITH(stream.synchronize(), Mentions("a negative value arrived"));
  CHECK_SAME(late_copy()(on_cpu(2)), on_cpu(2));
}

TEST_CASE("streams change no bit of a sharded step, and held memory is used again") {
  const std::array<Stream, 2> streams = {Stream(), Stream()};
  const Tensor x = by_rows(Arbitrary(0).normal({7, 16}));
  const Tensor w = parameter(Arbitrary(1).normal({16, 16}));
  const auto gradient = [&](bool has_streams) {
    Tensor hidden = x;
    for (int layer = 0; layer < 4; ++layer) {
      const auto step = [&] { return softmax(tanh(linear(hidden, w)), 0) + hidden; };
      hidden = has_streams ? on(streams[layer % 2], step) : step();
    }
    return grad({sum(hidden * hidden)}, {w})[0];
  };
  const Tensor want = gradient(false);
  for (int i = 0; i < 10; ++i) CHECK_SAME(gradient(true), want);
  // How far a worker lags decides how many blocks are held, but not more than a step has.
  const std::int64_t before = memory_stats(default_device()).system_allocations;
  for (int i = 0; i < 100; ++i) gradient(true);
  CHECK(memory_stats(default_device()).system_allocations - before < 100);
}

}  // namespace
}  // namespace tessera::test
