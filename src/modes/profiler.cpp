#include <tessera/collectives.h>
#include <tessera/factories.h>
#include <tessera/modes.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "src/layout/hash.h"
#include "src/layout/json.h"
#include "strategies/topology.h"

namespace tessera {
namespace {

constexpr int kComputeLane = 0;
constexpr int kCommunicationLane = 1;

// Every rank's items on rank 0, and nothing on the others.
template <class T>
std::vector<std::vector<T>> gather_on_first(std::span<const T> own) {
  const FactoryOptions on_host{.device = Device::cpu};
  std::vector<Tensor> parts(world_size(), empty({0}, {.dtype = u8, .device = Device::cpu}));
  parts[0] = from_bytes(std::as_bytes(own), {std::int64_t(own.size_bytes())}, u8, on_host);
  std::vector<std::vector<T>> gathered;
  for (const Tensor& part : all_to_all(parts, Mesh({{"all", world_size()}}, Device::cpu), "all")) {
    const std::vector<std::uint8_t> bytes = part.to_vector<std::uint8_t>();
    std::vector<T>& items = gathered.emplace_back(bytes.size() / sizeof(T));
    if (!bytes.empty()) std::memcpy(items.data(), bytes.data(), bytes.size());
  }
  return gathered;
}

class TraceFile {
 public:
  explicit TraceFile(const std::string& path) : path_(path), file_(path) {
    check();
    file_ << R"({"displayTimeUnit":"ns","traceEvents":[)";
  }

  void name_rank(int pid, bool is_cut_short) {
    const std::string name = fmt::format("rank {}{}", pid, is_cut_short ? " (cut short)" : "");
    add_name("process_name", pid, 0, name);
    add_name("thread_name", pid, kComputeLane, "compute stream");
    add_name("thread_name", pid, kCommunicationLane, "communication stream");
  }

  // `label` is the JSON of a name and its arguments. Times are in nanoseconds.
  void add_span(int pid, int lane, std::string_view label, std::int64_t start, std::int64_t end) {
    add(fmt::format(R"({{"ph":"X","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},{}}})", pid, lane,
                    double(start) / 1e3, double(end - start) / 1e3, label));
  }

  void close() {
    file_ << "\n]}\n";
    file_.close();
    check();
  }

 private:
  void add_name(const char* kind, int pid, int lane, const std::string& name) {
    add(to_string(Json::object({{"ph", "M"},
                                {"name", kind},
                                {"pid", pid},
                                {"tid", lane},
                                {"args", Json::object({{"name", name}})}})));
  }
  void add(const std::string& event) { file_ << std::exchange(separator_, ",\n") << event; }
  void check() const {
    if (!file_) fail("cannot write the trace to '{}': {}", path_, std::strerror(errno));
  }

  std::string path_;
  std::ofstream file_;
  const char* separator_ = "\n";
};

std::int64_t nanoseconds_of(std::chrono::steady_clock::time_point time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

std::vector<std::string_view> lines_of(const std::vector<char>& text) {
  std::vector<std::string_view> lines;
  for (std::string_view rest(text.data(), text.size()); !rest.empty();
       rest.remove_prefix(lines.back().size() + 1)) {
    lines.push_back(rest.substr(0, rest.find('\n')));
  }
  return lines;
}

}  // namespace

Profiler::Profiler() {
  const DisableModes unseen;
  barrier();
  origin_ = Clock::now();
}

void Profiler::add(Clock::time_point start, std::string_view name, std::uint64_t meeting) {
  const std::int64_t end = nanoseconds_of(Clock::now());
  if (spans_.size() == kMostSpans) return;
  const std::string label = fmt::format(R"("name":{},"args":{{"call":{}}})",
                                        Json(std::string(name)), Json(to_string(current_caller())));
  spans_.push_back({nanoseconds_of(start), end,
                    labels_.try_emplace(label, labels_.size()).first->second, meeting});
}

Tensors Profiler::on_op(Call& call) {
  const Clock::time_point start = Clock::now();
  Tensors results = dispatch(call);
  if (!results.empty() && results[0].device() != Device::cpu) synchronize();
  // The ops that run fused groups do so under the group's name.
  add(start, call.op.name().starts_with("fused") ? current_caller().op : call.op.name(), 0);
  return results;
}

void Profiler::on_exchange(const Exchange& exchange) {
  if (exchange.device != Device::cpu) synchronize();
  add(exchange.start, current_caller().op, mix(exchange.group, ++meetings_[exchange.group]) | 1);
}

void Profiler::write(const std::string& path) const {
  const DisableModes unseen;
  std::vector<std::string_view> in_order(labels_.size());
  for (const auto& [label, index] : labels_) in_order[index] = label;
  std::string text;
  for (const std::string_view label : in_order) (text += label) += '\n';
  auto spans = gather_on_first<Span>(spans_);
  const auto origins = gather_on_first<std::int64_t>(std::array{nanoseconds_of(origin_)});
  const auto texts = gather_on_first<char>(text);
  if (rank() != 0) return;

  // The ranks of a host share a clock, which is closer than any barrier could set theirs.
  std::map<int, std::int64_t> host_origins;
  for (int pid = 0; pid < world_size(); ++pid) {
    std::int64_t& origin = host_origins.try_emplace(host_of(pid), origins[pid][0]).first->second;
    origin = std::min(origin, origins[pid][0]);
  }
  std::map<std::uint64_t, std::int64_t> last_arrival;
  for (int pid = 0; pid < world_size(); ++pid) {
    for (Span& span : spans[pid]) {
      span.start -= host_origins[host_of(pid)];
      span.end -= host_origins[host_of(pid)];
      if (span.meeting != 0)
        last_arrival[span.meeting] = std::max(last_arrival[span.meeting], span.start);
    }
  }
  TraceFile trace(path);
  for (int pid = 0; pid < world_size(); ++pid) {
    trace.name_rank(pid, spans[pid].size() == kMostSpans);
    const std::vector<std::string_view> labels = lines_of(texts[pid]);
    for (const Span& span : spans[pid]) {
      trace.add_span(pid, span.meeting == 0 ? kComputeLane : kCommunicationLane, labels[span.label],
                     span.start, span.end);
      if (span.meeting == 0) continue;
      const std::int64_t met = std::clamp(last_arrival[span.meeting], span.start, span.end);
      if (met > span.start)
        trace.add_span(pid, kCommunicationLane, R"("name":"wait")", span.start, met);
      trace.add_span(pid, kCommunicationLane, R"("name":"transfer")", met, span.end);
    }
  }
  trace.close();
}

}  // namespace tessera
