#include "strategies/topology.h"

#include "src/layout/hash.h"
#include "strategies/cost.h"

namespace tessera {
namespace {

constinit Topology current;
constinit std::vector<int> hosts;
constinit std::uint64_t version = 0;

}  // namespace

std::uint64_t Topology::hash() const {
  std::uint64_t hash = ranks_per_host;
  for (const DeviceRates& rates : {cpu, cuda}) {
    for (const double rate :
         {rates.within_host.latency, rates.within_host.bandwidth, rates.between_hosts.latency,
          rates.between_hosts.bandwidth, rates.flops, rates.memory_bandwidth}) {
      hash = mix(hash, std::bit_cast<std::uint64_t>(rate));
    }
  }
  return hash;
}

const Topology& topology() { return current; }

void set_topology(const Topology& topology) {
  current = topology;
  ++version;
}

int host_of(int rank) {
  return rank < std::ssize(hosts) ? hosts[rank] : rank / current.ranks_per_host;
}

void set_hosts(std::vector<int> host_of_rank) {
  hosts = std::move(host_of_rank);
  ++version;
}

std::uint64_t cost_model_version() { return version; }

}  // namespace tessera
