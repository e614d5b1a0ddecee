#pragma once

#include <tessera/device.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

// A path between two ranks.
struct LinkSpeed {
  double latency = 0;    // Seconds.
  double bandwidth = 0;  // Bytes a second that one rank receives.
};

// The speeds of ranks on one kind of device.
struct DeviceRates {
  LinkSpeed within_host;
  LinkSpeed between_hosts;
  double flops = 0;             // A second, on one rank.
  double memory_bandwidth = 0;  // Bytes read plus written a second, on one rank.
};

// The machine that plans are priced for. The defaults are a core of a recent server with 100 Gbit/s
// Ethernet, and a data-centre GPU with NVLink and InfiniBand.
struct Topology {
  // For meshes that are only imagined: a running job knows where its ranks are.
  int ranks_per_host = 8;
  DeviceRates cpu = {{1e-6, 1e10}, {2e-5, 1.5e9}, 1e11, 4e10};
  DeviceRates cuda = {{1e-5, 2e11}, {2.5e-5, 2.5e10}, 2e14, 2e12};

  DeviceRates& rates(Device device) { return device == Device::cpu ? cpu : cuda; }
  const DeviceRates& rates(Device device) const { return device == Device::cpu ? cpu : cuda; }
  std::uint64_t hash() const;
};

// The topology in force. Ranks must change it together, and not while other threads plan.
const Topology& topology();
void set_topology(const Topology& topology);

// Ranks on one host get the same number.
int host_of(int rank);
// Gives the host of each rank of a running job. An empty list goes back to `ranks_per_host`.
void set_hosts(std::vector<int> host_of_rank);

// A topology file. What it leaves out keeps its default; unknown keys are refused.
Topology parse_topology(std::string_view json);
Topology read_topology(const std::string& path);
std::string to_json(const Topology& topology);

// Puts the file that `TESSERA_TOPOLOGY` names in force, if the variable is set.
void load_topology_from_environment();

}  // namespace tessera
