#include "collectives/attempt.h"

#include <algorithm>
#include <array>

#include "collectives/checks.h"
#include "collectives/summaries.h"
#include "src/array/elementwise.h"
#include "src/layout/process.h"

namespace tessera {
namespace {

using Message = std::array<char, 4096>;

template <class T>
std::vector<T> gather(const T& value, CallSite site = CallSite::here()) {
  static const Mesh job({{"job", world_size()}}, Device::cpu);
  const CallerScope caller({"the exchange of results", site});
  std::vector<T> values(world_size());
  download(values.data(),
           gather_summaries(job, 1, upload(&value, {sizeof(T)}, u8, Device::cpu), 0));
  return values;
}

}  // namespace

double greatest_of_ranks(double value) {
  const std::vector<double> values = gather(value);
  return *std::max_element(values.begin(), values.end());
}

bool ranks_agree_on(std::uint64_t value) {
  const std::vector<std::uint64_t> values = gather(value);
  return std::count(values.begin(), values.end(), value) == world_size();
}

std::optional<std::string> attempt(const std::function<void()>& work) {
  std::optional<std::string> problem = failure_of([&] {
    work();
    check_before_read();
  });
  bool has_failed = false;
  const auto disagreement =
      failure_of([&] { has_failed = greatest_of_ranks(problem ? 1 : 0) > 0; });
  if (!disagreement && !has_failed) return std::nullopt;
  if (disagreement) restart_job();
  // Data that was bad must not be held against the next piece of work.
  failure_of(check_before_read);

  // A rank that throws makes the others disagree with it, so its own message says more.
  Message own = {};
  if (problem && !(disagreement && problem->find(*disagreement) != std::string::npos)) {
    problem->copy(own.data(), own.size() - 1);
  }
  const std::vector<Message> all = gather(own);
  const auto first =
      std::find_if(all.begin(), all.end(), [](const Message& m) { return m[0] != 0; });
  if (first == all.end()) return disagreement.value_or("");
  if (std::count(all.begin(), all.end(), *first) == world_size()) return first->data();
  return fmt::format("on rank {}: {}", first - all.begin(), first->data());
}

}  // namespace tessera
