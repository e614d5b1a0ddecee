#include <tessera/memory.h>
#include <tessera/modes.h>

#include <algorithm>

namespace tessera {
namespace {

std::string current_op() {
  const Caller& caller = current_caller();
  return std::string(caller.op) + (caller.is_backward ? " (backward)" : "");
}

// A line for each op in falling order of `weight`, and one for the total.
template <class Figures, class Weight, class Row>
std::string table(std::string_view heading, const std::map<std::string, Figures>& by_op,
                  const Figures& total, const Weight& weight, const Row& row) {
  std::vector<std::pair<std::string, Figures>> lines(by_op.begin(), by_op.end());
  std::stable_sort(lines.begin(), lines.end(), [&](const auto& a, const auto& b) {
    return weight(a.second) > weight(b.second);
  });
  lines.emplace_back("total", total);
  std::string text = fmt::format("{:<42}{}\n", fmt::format("op, on rank {}", rank()), heading);
  for (const auto& [op, figures] : lines) text += fmt::format("{:<42}{}\n", op, row(figures));
  return text;
}

void add_to(CommStats& total, const CommStats& more) {
  total = {total.collectives + more.collectives, total.bytes_sent + more.bytes_sent,
           total.bytes_received + more.bytes_received};
}

}  // namespace

void CommCounter::on_collective(const Collective& collective) {
  add_to(by_op_[current_op()], {1, collective.bytes_sent, collective.bytes_received});
}

CommStats CommCounter::total() const {
  CommStats total;
  for (const auto& [op, stats] : by_op_) add_to(total, stats);
  return total;
}

std::string CommCounter::report() const {
  constexpr std::string_view kColumns = "{:>12}{:>16}{:>16}";
  return table(
      fmt::format(kColumns, "collectives", "bytes sent", "bytes received"), by_op_, total(),
      [](const CommStats& stats) { return stats.bytes_received; },
      [&](const CommStats& stats) {
        return fmt::format(kColumns, stats.collectives, stats.bytes_sent, stats.bytes_received);
      });
}

Tensors FlopCounter::on_op(Call& call) {
  const Device device = call.operands.empty() ? Device::cpu : call.operands[0].device();
  const bool makes_results = call.out.empty() && !call.args.schema().is_view();
  const std::int64_t earlier_peak = memory_stats(device).peak;
  Tensors results = dispatch(call);

  Cost& cost = by_op_[current_op()];
  ++cost.calls;
  for (const Tensor& result : results) {
    if (makes_results)
      cost.bytes_made += result.local_shape().numel() * size_of(spec_of(result)->held);
  }
  // The allocator's own peak tells of scratch memory, but only while it is rising.
  const MemoryStats memory = memory_stats(device);
  peak_bytes_ = std::max(peak_bytes_, memory.peak > earlier_peak ? memory.peak : memory.in_use);
  return results;
}

void FlopCounter::on_kernel(double flops) {
  if (flops > 0) by_op_[current_op()].flops += flops;
}

FlopCounter::Cost FlopCounter::total() const {
  Cost total;
  for (const auto& [op, cost] : by_op_) {
    total = {total.calls + cost.calls, total.flops + cost.flops,
             total.bytes_made + cost.bytes_made};
  }
  return total;
}

std::string FlopCounter::report() const {
  return table(
             fmt::format("{:>12}{:>16}{:>16}", "calls", "FLOPs", "bytes made"), by_op_, total(),
             [](const Cost& cost) { return std::pair(cost.flops, cost.bytes_made); },
             [](const Cost& cost) {
               return fmt::format("{:>12}{:>16.0f}{:>16}", cost.calls, cost.flops, cost.bytes_made);
             }) +
         fmt::format("peak tensor memory: {} bytes\n", peak_bytes_);
}

Tensors OpRecorder::on_op(Call& call) {
  if (!ops_.contains(call.op.name())) ops_.emplace(call.op.name());
  return dispatch(call);
}

}  // namespace tessera
