#include "collectives/probe.h"

#include <tessera/run.h>

#include "src/array/backend.h"
#include "src/cli/explain/text.h"
#include "src/io/file.h"

namespace tessera::cli {

void probe(const ProbeOptions& options) {
  const Device device = options.device.value_or(default_device());
  backend(device);
  require(world_size() > 1,
          "probe measures links between ranks: launch it with `mpirun -n 2` or more");
  const Probe found = measure_topology(device);
  const std::string json = to_json(found.topology);
  if (rank() == 0) File(options.file, "w").write(json);
  if (options.prints_json) return print_once(json);

  Table table({"link", ">latency", ">bandwidth", ""});
  const auto add = [&](const char* name, const LinkSpeed& link, bool is_measured) {
    table.add({name, seconds_text(link.latency), fmt::format("{:.3g} GB/s", link.bandwidth / 1e9),
               is_measured ? "measured" : "assumed: this job has no such link"});
  };
  const DeviceRates& rates = found.topology.rates(device);
  add("within a host", rates.within_host, found.has_link_within_host);
  add("between hosts", rates.between_hosts, found.has_link_between_hosts);
  println("{} on {}, up to {} on a host\n{}Wrote {}, for --topology and TESSERA_TOPOLOGY.",
          count_text(world_size(), "rank"), device, found.topology.ranks_per_host,
          table.render(Format::plain), options.file);
}

}  // namespace tessera::cli
