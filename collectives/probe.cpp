#include "collectives/probe.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <map>

#include "collectives/collective.h"
#include "collectives/redistribute.h"
#include "src/array/elementwise.h"

namespace tessera {
namespace {

constexpr std::int64_t kFewBytes = 8;
constexpr std::int64_t kManyBytes = 8 << 20;

// The median time for two ranks to give each other `bytes`. Other ranks get 0.
double time_gather(const Mesh& pair, std::int64_t bytes, int samples) {
  if (!pair.contains(rank())) return 0;
  const auto route = find_route(make_spec({2 * bytes}, u8, {pair, {Shard(0)}}),
                                make_spec({2 * bytes}, u8, Layout::replicated(pair)));
  const Array part = filled({bytes}, 0, u8, pair.device());
  std::vector<double> seconds;
  for (int sample = 0; sample < samples; ++sample) {
    const auto start = std::chrono::steady_clock::now();
    move({*route, part});
    synchronize();
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::nth_element(seconds.begin(), seconds.begin() + samples / 2, seconds.end());
  return seconds[samples / 2];
}

// The bits of numbers that are not negative sort as the numbers do.
double longest(double seconds) {
  static const auto subject = std::make_shared<const comm::Subject>("sharing a measurement");
  return std::bit_cast<double>(comm::fold_over_job(
      subject, std::bit_cast<std::uint64_t>(seconds),
      [](std::uint64_t a, std::uint64_t b) { return std::max(a, b); }, true));
}

LinkSpeed measure_link(const std::vector<int>& ranks, Device device) {
  const Mesh pair({{"pair", 2}}, {{ranks[0], ranks[1]}, device});
  const double latency = longest(time_gather(pair, kFewBytes, 501));
  const double seconds = longest(time_gather(pair, kManyBytes, 9));
  return {latency, kManyBytes / std::max(seconds - latency, seconds / 2)};
}

}  // namespace

Probe measure_topology(Device device) {
  std::map<int, std::vector<int>> hosts;
  for (int rank = 0; rank < world_size(); ++rank) hosts[host_of(rank)].push_back(rank);
  const std::vector<int>& fullest =
      std::max_element(hosts.begin(), hosts.end(), [](const auto& a, const auto& b) {
        return a.second.size() < b.second.size();
      })->second;

  Probe probe = {topology(), fullest.size() > 1, hosts.size() > 1};
  probe.topology.ranks_per_host = static_cast<int>(fullest.size());
  DeviceRates& rates = probe.topology.rates(device);
  if (probe.has_link_within_host) rates.within_host = measure_link(fullest, device);
  if (probe.has_link_between_hosts) {
    rates.between_hosts =
        measure_link({hosts.begin()->second[0], hosts.rbegin()->second[0]}, device);
  }
  return probe;
}

}  // namespace tessera
