#include <tessera/extend.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <sstream>

#include "src/dispatch/plan.h"
#include "src/layout/json.h"
#include "tests/support/tensors.h"

using namespace tessera;
using namespace tessera::test;

namespace {

Tensor columns(const Shape& shape) { return randn(shape, {line_mesh(), {Shard(1)}}); }

// A tensor-parallel layer and its backward pass.
void small_step() {
  const Tensor x = columns({6, 400});
  const Tensor w = columns({5, 400}).requires_grad_();
  sum(softmax(linear(layer_norm(x, {400}), w), -1) * arange(5)).backward();
}

}  // namespace

TEST_CASE("the counters agree with the runtime, and the checkers add nothing to them") {
  const CommStats alone = traffic_of(small_step);
  CommCounter comm;
  FlopCounter flops;
  OpRecorder recorder;
  NanChecker nan;
  Shadow shadow;
  const ModeScope a(comm), b(flops), c(recorder), d(nan), e(shadow);
  CHECK(traffic_of(small_step).bytes_received == alone.bytes_received);
  CHECK(comm.total().collectives == alone.collectives);
  CHECK(comm.total().bytes_received == alone.bytes_received);
  CHECK(comm.by_op().contains("layer_norm") == (world_size() > 1));
  const int inner = (400 + world_size() - 1) / world_size();
  CHECK(flops.by_op().at("linear").flops == Approx(2 * 6 * 5 * inner));
  CHECK(flops.by_op().at("linear (backward)").flops == Approx(2 * 6 * 5 * inner));
  CHECK(flops.by_op().at("linear").bytes_made == 6 * 5 * 4);
  CHECK(flops.peak_bytes() >= 2 * 6 * inner * 4);
  CHECK(recorder.ops().contains("softmax"));
  CHECK_THAT(flops.report() + comm.report(), Mentions("linear (backward)") && Mentions("total"));
}

TEST_CASE("the first op to make a NaN is named on every rank") {
  const Tensor x =
      distribute(tensor({4.0F, 1.0F, 0.0F}), {line_mesh(), {Shard(0)}}).requires_grad_();
  NanChecker checker;
  const ModeScope scope(checker);
  CHECK_THROWS_WITH(exp(log(x - 0.5)),
                    Mentions("log(f32[3]:S0) made a NaN") && Mentions("modes_test.cpp"));
  CHECK_THROWS_WITH(sum(sqrt(x) * 0).backward(),
                    Mentions("the gradient of sqrt") && Mentions("made a NaN"));
  CHECK_THROWS_WITH(tensor({NAN}) + 1, Mentions("'input' came with it"));
}

TEST_CASE("the shadow names the first op whose rule is wrong") {
  if (world_size() == 1) return;
  const PlanChooser chooser([](Rule& rule) {
    if (rule.args.schema().name == "tanh") rule.passes(Partial(), {0});
    return rank_candidates(rule)[0];
  });
  Shadow shadow;
  const ModeScope scope(shadow);
  CHECK_THROWS_WITH(exp(tanh(sum(columns({3, 8}), 1))),
                    Mentions("tanh(f32[3]:P) is not what one rank computes"));
}

TEST_CASE("autocast lowers products and raises losses, and gradients keep their dtype") {
  const Tensor x = columns({6, 40});
  const Tensor w = (columns({5, 40}) * 0.1).requires_grad_();
  const Tensor targets = tensor({0, 1, 2, 3, 4, 0});
  const Tensor exact = grad({cross_entropy(linear(x, w), targets)}, {w})[0];
  Autocast autocast(GENERATE(bf16, f16));
  const ModeScope scope(autocast);
  const Tensor logits = linear(x, w);
  CHECK(size_of(logits.dtype()) == 2);
  const Tensor loss = cross_entropy(logits, targets);
  CHECK(loss.dtype() == f32);
  loss.backward();
  CHECK_SAME(w.grad(), exact, 2e-2);
  CHECK(linear(x.to(f64), w.to(f64)).dtype() == f64);
}

TEST_CASE("the guard refuses large moves that were not asked for") {
  if (world_size() == 1) return;
  const Tensor x = columns({64, 512});
  RedistributionGuard guard(1000);
  const ModeScope scope(guard);
  CHECK(traffic_of([&] {
          CHECK_THROWS_WITH(flatten(x), Mentions("f32[64,512]:S1") && Mentions("allows 1000"));
        }).bytes_received == 0);
  CHECK_NOTHROW(flatten(redistribute(x, {line_mesh(), {Shard(0)}})));
  CHECK_NOTHROW(softmax(x, 1));
}

TEST_CASE("the profiler writes one trace, and tells waiting from transfer") {
  const std::string path = fmt::format("/tmp/tessera-trace-{}.json", getpid());
  Profiler profiler;
  {
    const ModeScope scope(profiler);
    const Scope named("a \"quoted\"\nname");
    small_step();
  }
  profiler.write(path);
  if (rank() != 0) return;
  std::stringstream text;
  text << std::ifstream(path).rdbuf();
  std::remove(path.c_str());
  const Json trace = parse_json(text.str());
  std::set<std::int64_t> ranks;
  double collectives = 0;
  double parts = 0;
  for (const Json& event : trace.at("traceEvents").items()) {
    if (event.at("ph").text() != "X") continue;
    const std::string& name = event.at("name").text();
    if (name == "softmax") ranks.insert(event.at("pid").integer());
    if (event.at("tid").integer() == 1)
      (name == "wait" || name == "transfer" ? parts : collectives) += event.at("dur").real();
  }
  CHECK(std::ssize(ranks) == world_size());
  CHECK(parts == Approx(collectives));
  CHECK((collectives > 0) == (world_size() > 1));
}
