#include <future>
#include <set>

#include "tests/support/tensors.h"

using namespace tessera;
using namespace tessera::test;

namespace {

constexpr int kThreads = 4;

// What `work` gives on each of several threads at once, while this one does `meanwhile`.
template <class Work>
auto on_threads(
    const Work& work, const std::function<void()>& meanwhile = [] {}) {
  std::vector<std::future<decltype(work(0))>> running;
  running.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) running.push_back(std::async(std::launch::async, work, i));
  meanwhile();
  std::vector<decltype(work(0))> results;
  results.reserve(kThreads);
  for (auto& result : running) results.push_back(result.get());
  return results;
}

}  // namespace

TEST_CASE("threads that read one plain tensor get what one thread gets, beside collectives") {
  const Tensor shared = Arbitrary(0).normal({300, 64});
  const auto train = [&](int thread) {
    Generator generator = {static_cast<std::uint64_t>(thread)};
    std::vector<float> values;
    for (int step = 0; step < 25; ++step) {
      const Tensor weight =
          randn({64, 50 + 10 * step}, {.requires_grad = true, .generator = &generator});
      const Tensor hidden = gelu(matmul(shared, weight));
      const Tensor loss = mean(log_softmax(hidden, 1) * cumsum(hidden, 0));
      loss.backward();
      values.push_back(loss.item<float>());
      values.push_back(vector_norm(weight.grad()).item<float>());
      if (step % 8 == thread) empty_cache(shared.device());
    }
    return values;
  };
  const Tensor shards = distribute(shared, {line_mesh(), {Shard(0)}});
  const auto results = on_threads(train, [&] {
    for (int step = 0; step < 25; ++step) CHECK(sum(shards - shared).item<float>() == 0);
  });
  for (int thread = 0; thread < kThreads; ++thread) CHECK(results[thread] == train(thread));
}

TEST_CASE("threads that share a generator never get the same draw") {
  const Generator before = plain_generator();
  const auto draw = [](int /*thread*/) {
    std::vector<double> values(2000);
    for (double& value : values) value = rand(Shape(), {.dtype = f64}).item<double>();
    return values;
  };
  std::set<double> distinct;
  for (const auto& values : on_threads(draw)) distinct.insert(values.begin(), values.end());
  CHECK(distinct.size() == 2000 * kThreads);
  CHECK(plain_generator().draws == before.draws + 2000 * kThreads);
}

TEST_CASE("a history that one thread records, another may differentiate") {
  const auto record = [](int thread) {
    const Tensor x = full({5}, thread + 1.0).requires_grad_();
    return std::pair(x, sum(x * x));
  };
  for (const auto& [x, loss] : on_threads(record)) {
    loss.backward();
    CHECK_SAME(x.grad(), x * 2);
  }
}

TEST_CASE("bad data that one thread meets is thrown by the next read on any") {
  const Tensor rest = std::async(std::launch::async, [] { return 1 % tensor({0}); }).get();
  CHECK_THROWS_WITH(rest.item<int>(), Mentions("divided by zero"));
}
