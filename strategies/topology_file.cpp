#include <tessera/error.h>
#include <tessera/mesh.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "src/layout/json.h"
#include "strategies/topology.h"

namespace tessera {
namespace {

constexpr std::size_t kMaxFileBytes = 1 << 14;

// A figure of the file, in the file's unit.
struct Field {
  std::string key;
  double& value;
  double unit;
};

std::vector<Field> fields_of(DeviceRates& rates) {
  return {{"within_host_latency_us", rates.within_host.latency, 1e-6},
          {"within_host_gb_per_s", rates.within_host.bandwidth, 1e9},
          {"between_hosts_latency_us", rates.between_hosts.latency, 1e-6},
          {"between_hosts_gb_per_s", rates.between_hosts.bandwidth, 1e9},
          {"gflop_per_s", rates.flops, 1e9},
          {"memory_gb_per_s", rates.memory_bandwidth, 1e9}};
}

void read_rates(DeviceRates& rates, const Json& object) {
  const std::vector<Field> fields = fields_of(rates);
  std::vector<std::string> keys;
  keys.reserve(fields.size());
  for (const Field& field : fields) keys.push_back(field.key);
  object.allow_only(keys);
  for (const Field& field : fields) {
    const Json* given = object.find(field.key);
    if (given == nullptr) continue;
    if (!(given->real() >= 1e-9 && given->real() <= 1e9)) given->refuse("from 1e-9 to 1e9");
    field.value = given->real() * field.unit;
  }
}

}  // namespace

Topology parse_topology(std::string_view json) {
  require(json.size() <= kMaxFileBytes, "a topology may have at most {} bytes", kMaxFileBytes);
  const Json object = parse_json(json);
  object.allow_only({"ranks_per_host", "cpu", "cuda"});
  Topology result;
  for (const Json& member : object.members()) {
    if (member.key() != "ranks_per_host") {
      read_rates(result.rates(parse_device(member.key())), member);
    } else if (member.integer() >= 1 && member.integer() <= kMaxRanks) {
      result.ranks_per_host = static_cast<int>(member.integer());
    } else {
      member.refuse(fmt::format("from 1 to {}", kMaxRanks));
    }
  }
  return result;
}

Topology read_topology(const std::string& path) {
  std::FILE* file = std::fopen(path.c_str(), "rb");
  if (file == nullptr) fail("cannot open the topology file '{}': {}", path, std::strerror(errno));
  std::string text(kMaxFileBytes + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file));
  std::fclose(file);
  try {
    return parse_topology(text);
  } catch (const Error& error) {
    fail("topology file '{}': {}", path, error.what());
  }
}

std::string to_json(const Topology& topology) {
  std::string text = fmt::format("{{\n  \"ranks_per_host\": {}", topology.ranks_per_host);
  for (const Device device : {Device::cpu, Device::cuda}) {
    DeviceRates rates = topology.rates(device);
    text += fmt::format(",\n  \"{}\": {{", device);
    const char* separator = "";
    for (const Field& field : fields_of(rates)) {
      text += fmt::format("{}\n    \"{}\": {:g}", separator, field.key, field.value / field.unit);
      separator = ",";
    }
    text += "\n  }";
  }
  return text + "\n}\n";
}

void load_topology_from_environment() {
  const char* path = std::getenv("TESSERA_TOPOLOGY");
  if (path != nullptr && *path != '\0') set_topology(read_topology(path));
}

}  // namespace tessera
