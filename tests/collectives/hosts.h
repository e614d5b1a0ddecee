#pragma once

#include <vector>

#include "strategies/topology.h"
#include "tests/support/tensors.h"

namespace tessera::test {

// Spreads the ranks over imagined hosts, so that groups which span them use MPI's messages in place
// of shared memory. With 0 they stay where they are.
class RanksPerHost {
 public:
  explicit RanksPerHost(int count) {
    std::vector<int> imagined;
    for (int rank = 0; rank < world_size(); ++rank) {
      real_.push_back(host_of(rank));
      imagined.push_back(count == 0 ? host_of(rank) : host_of(rank) * world_size() + rank / count);
    }
    set_hosts(imagined);
  }
  ~RanksPerHost() { set_hosts(real_); }

 private:
  std::vector<int> real_;
};

}  // namespace tessera::test
