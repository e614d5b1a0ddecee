#pragma once

#include "strategies/topology.h"

namespace tessera {

struct Probe {
  // The one in force, with what could be measured put in.
  Topology topology;
  // A link is measured only where the job has two ranks that it joins.
  bool has_link_within_host = false;
  bool has_link_between_hosts = false;
};

// Times gathers of `device` tensors between two ranks of one host, and between two of different
// hosts. All ranks of the job call it and get the same figures. It takes about a second.
Probe measure_topology(Device device);

}  // namespace tessera
