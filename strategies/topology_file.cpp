#include <nlohmann/json.hpp>
#include <tessera/error.h>
#include <tessera/mesh.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "src/layout/spelling.h"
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

void read_rates(DeviceRates& rates, const std::string& device, const nlohmann::json& object) {
  require(object.is_object(), "'{}' must be an object of rates", device);
  const std::vector<Field> fields = fields_of(rates);
  std::vector<std::string> keys;
  keys.reserve(fields.size());
  for (const Field& field : fields) keys.push_back(field.key);
  for (auto item = object.begin(); item != object.end(); ++item) {
    const auto found = std::find(keys.begin(), keys.end(), item.key());
    require(found != keys.end(), "'{}' has no rate '{}'; {}", device, item.key(),
            suggest(item.key(), keys));
    const double number = item->is_number() ? item->get<double>() : 0;
    require(number >= 1e-9 && number <= 1e9, "'{}' of '{}' must be a number from 1e-9 to 1e9",
            item.key(), device);
    const Field& field = fields[found - keys.begin()];
    field.value = number * field.unit;
  }
}

}  // namespace

Topology parse_topology(std::string_view json) {
  require(json.size() <= kMaxFileBytes, "a topology may have at most {} bytes", kMaxFileBytes);
  nlohmann::json object;
  try {
    object = nlohmann::json::parse(json);
  } catch (const nlohmann::json::exception& error) {
    fail("it is not JSON: {}", error.what());
  }
  require(object.is_object(), "a topology must be a JSON object, as `tessera probe` writes");
  Topology result;
  for (auto item = object.begin(); item != object.end(); ++item) {
    if (item.key() == "ranks_per_host") {
      const auto count = item->is_number_integer() ? item->get<std::int64_t>() : 0;
      require(count >= 1 && count <= kMaxRanks, "'ranks_per_host' must be an integer from 1 to {}",
              kMaxRanks);
      result.ranks_per_host = static_cast<int>(count);
    } else {
      require(item.key() == "cpu" || item.key() == "cuda", "a topology has no key '{}'; {}",
              item.key(), suggest(item.key(), {"ranks_per_host", "cpu", "cuda"}));
      read_rates(result.rates(parse_device(item.key())), item.key(), *item);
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
