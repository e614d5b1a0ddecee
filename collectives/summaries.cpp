#include "collectives/summaries.h"

#include <numeric>

#include "collectives/collective.h"
#include "collectives/lines.h"
#include "src/array/elementwise.h"
#include "strategies/merge_tree.h"

namespace tessera {
namespace {

using comm::Collective;
using comm::Subject;

Array stack_for(const Array& summary, std::int64_t count) {
  Shape shape = summary.shape();
  shape.insert(shape.begin(), count);
  return {shape, summary.dtype(), summary.device()};
}

Collective collective_for(const Group& group, const std::shared_ptr<const Subject>& subject,
                          const Array& summary, std::uint64_t lineage) {
  return {group,
          summary.device(),
          {.subject = subject,
           .each = &summary,
           .lineage = lineage,
           .fits_shared_memory = summary.nbytes() <= 2 * Collective::shared_round_bytes()}};
}

// One round, which stacks the summaries of `senders` and gives this rank's to `receivers`.
Array swap_summaries(Collective& collective, const Array& summary, std::span<const int> senders,
                     std::span<const int> receivers) {
  Array parts = stack_for(summary, std::ssize(senders));
  if (!receivers.empty()) collective.send(receivers, summary);
  std::int64_t own = 0;
  for (std::int64_t i = 0; i < std::ssize(senders); ++i) {
    if (senders[i] == this_process.rank) {
      own = i;
    } else {
      collective.receive(senders[i], parts.select(0, i));
    }
  }
  collective.start();
  kernels::copy(parts.select(0, own), summary);
  collective.finish();
  collective.end_round();
  return parts;
}

Array merge(Collective& collective, const Group& group, Array summary, const Combine& combine) {
  for (routing::MergeRound& round : routing::merge_rounds(group.index, group.size())) {
    for (int& member : round.senders) member = group.ranks[member];
    for (int& member : round.receivers) member = group.ranks[member];
    const Array parts = swap_summaries(collective, summary, round.senders, round.receivers);
    summary = Array(summary.shape(), summary.dtype(), summary.device());
    combine(summary, parts);
  }
  return summary;
}

}  // namespace

Array gather_summaries(const Mesh& mesh, AxisSet axes, const Array& summary,
                       std::uint64_t lineage) {
  const comm::Line& line = comm::line_of(mesh, axes, "gathering summaries");
  const comm::Counting counting(line.group, {&mesh, axes, summary.nbytes()});
  Collective collective = collective_for(line.group, line.subject, summary, lineage);
  return swap_summaries(collective, summary, line.group.ranks, line.others);
}

Array merge_summaries(const Mesh& mesh, AxisSet axes, const Array& summary, std::uint64_t lineage,
                      const Combine& combine) {
  const comm::Line& line = comm::line_of(mesh, axes, "merging summaries");
  const comm::Counting counting(line.group, {&mesh, axes, summary.nbytes()});
  Collective collective = collective_for(line.group, line.subject, summary, lineage);
  return merge(collective, line.group, summary, combine);
}

void comm::barrier_among(const Group& group, const std::shared_ptr<const Subject>& subject) {
  const Counting counting(group);
  Collective collective(group, Device::cpu, {.subject = subject, .fits_shared_memory = true});
  merge(collective, group, Array({0}, u8, Device::cpu), [](const Array&, const Array&) {});
}

std::uint64_t comm::fold_over_job(
    const std::shared_ptr<const Subject>& subject, std::uint64_t value,
    const std::function<std::uint64_t(std::uint64_t, std::uint64_t)>& fold, bool is_counted) {
  const Group& world = world_group();
  std::optional<Counting> counting;
  if (is_counted) counting.emplace(world);
  Collective collective(world, Device::cpu,
                        {.subject = subject, .fits_shared_memory = true, .is_counted = is_counted});
  const Array merged = merge(collective, world, upload(&value, {}, i64, Device::cpu),
                             [&](const Array& result, const Array& parts) {
                               if (this_process.dry_run) return;
                               const auto* values = parts.data<std::uint64_t>();
                               *result.data<std::uint64_t>() = std::accumulate(
                                   values + 1, values + parts.size(0), values[0], fold);
                             });
  download(&value, merged);
  return value;
}

void share_among(const Group& group, std::span<std::byte> bytes) {
  const auto subject = std::make_shared<const Subject>(
      fmt::format("making the GPU communicator of {} ranks", group.size()), group.hash);
  Collective collective(group, Device::cpu, {.subject = subject, .is_counted = false});
  const Array own = upload(bytes.data(), {std::ssize(bytes)}, u8, Device::cpu);
  download(bytes.data(), merge(collective, group, own, [](const Array& first, const Array& parts) {
             kernels::copy(first, parts.select(0, 0));
           }));
}

}  // namespace tessera
