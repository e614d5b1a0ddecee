#include "collectives/dry_run.h"

#include <tessera/dry_run.h>
#include <tessera/mesh.h>

#include <algorithm>
#include <cstdlib>

#include "src/layout/process.h"
#include "src/layout/scanner.h"
#include "strategies/topology.h"

namespace tessera {
namespace {

std::string_view variable(const char* name, std::string_view otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

int number_in(const char* name, int lowest, int highest) {
  Scanner in(name, variable(name, "0"));
  const auto number = static_cast<int>(in.integer(lowest, highest));
  in.expect_end();
  return number;
}

}  // namespace

bool is_dry_run() { return this_process.dry_run; }

void start_dry_run(int ranks, int rank) {
  const int per_host = std::min(ranks, topology().ranks_per_host);
  this_process = {rank, ranks, rank % per_host, per_host, this_process.default_device, true};
}

bool is_dry_run_asked_for() { return !variable("TESSERA_DRY_RUN").empty(); }

void start_dry_run_as_asked() {
  const int ranks = number_in("TESSERA_DRY_RUN", 1, kMaxRanks);
  start_dry_run(ranks, number_in("TESSERA_DRY_RUN_RANK", 0, ranks - 1));
  this_process.default_device = parse_device(variable("TESSERA_DRY_RUN_DEVICE", "cpu"));
}

}  // namespace tessera
