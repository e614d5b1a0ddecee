#include "strategies/cost.h"

#include <algorithm>

#include "strategies/leg.h"
#include "strategies/merge_tree.h"
#include "strategies/topology.h"

namespace tessera {
namespace {

using namespace routing;

// Meshes up to this size are searched whole for the rank that receives most.
constexpr int kSearchedRanks = 16;
// Messages of one round overlap, so each further one adds only this much of the latency.
constexpr double kFurtherMessage = 0.1;

double seconds_for(Device device, bool is_within_host, int rounds, int messages,
                   std::int64_t bytes) {
  const DeviceRates& rates = topology().rates(device);
  const LinkSpeed& link = is_within_host ? rates.within_host : rates.between_hosts;
  return (rounds + kFurtherMessage * (messages - rounds)) * link.latency +
         static_cast<double>(bytes) / link.bandwidth;
}

// On a large mesh the rank that receives most is sought at the ends of the axes and next to the
// origin, where the largest boxes meet the smallest overlaps.
std::int64_t most_received(const Leg& leg) {
  const int size = leg.to.layout.mesh().size();
  std::int64_t most = size_of(leg.from.held);
  const auto consider = [&](int position) { most = std::max(most, leg.bytes_received(position)); };
  if (size <= kSearchedRanks) {
    for (int position = 0; position < size; ++position) consider(position);
    return most;
  }
  consider(0);
  consider(size - 1);
  for (int axis = 0; axis < leg.to.layout.mesh().ndim(); ++axis) {
    if (leg.target.size(axis) > 1) consider(leg.target.stride(axis));
    if (leg.target.size(axis) > 2) consider((leg.target.size(axis) - 1) * leg.target.stride(axis));
  }
  return most;
}

// The ranks that send to one: a small group, or of a large one those whose cells meet its box.
int senders_of(const Leg& leg, AxisSet axes) {
  const int group = leg.source.count(axes & ~(leg.source.replicated | leg.gathered));
  if (group <= kSearchedRanks) return group;
  std::int64_t most = 0;
  for (const int position : {0, leg.to.layout.mesh().size() - 1}) {
    const Box box = leg.target.box(position);
    std::int64_t cells = 1;
    for (const Grid::Ruler& ruler : leg.source.rulers()) {
      const std::int64_t start = box.start[ruler.dim];
      const auto next_cut = std::upper_bound(ruler.cuts.begin(), ruler.cuts.end(), start);
      cells *= 1 + (std::lower_bound(next_cut, ruler.cuts.end(), start + box.shape[ruler.dim]) -
                    next_cut);
    }
    most = std::max(most, cells * leg.source.count(leg.reduced));
  }
  return static_cast<int>(std::min<std::int64_t>(group, most));
}

Traffic estimate_leg(const Leg& leg) {
  if (!leg.moves_data()) return {};
  const AxisSet axes = leg.is_one_mesh ? leg.crossed_axes() : ~AxisSet{0};
  const bool is_within_host = leg.source.corners_share_host(axes) &&
                              leg.target.corners_share_host(axes) &&
                              host_of(leg.source.rank_at(0)) == host_of(leg.target.rank_at(0));
  const int senders = senders_of(leg, axes);
  const int partners = leg.target.count(leg.swapped_axes()) - 1;
  const std::int64_t bytes = most_received(leg);
  return {1, bytes,
          seconds_for(leg.from.device, is_within_host, partners > 0 ? 2 : 1,
                      std::max(senders - 1, 1) + partners, bytes)};
}

}  // namespace

Traffic estimate_redistribution(const TensorSpec& from, const TensorSpec& to) {
  if (!from.layout.has_mesh() || !to.layout.has_mesh() || from.layout == to.layout) return {};
  const Spec middle = waypoint(from, to);
  if (!middle) return estimate_leg(Leg(from, to));
  Traffic traffic = estimate_leg(Leg(from, *middle));
  traffic += estimate_leg(Leg(*middle, to));
  traffic.collectives = std::min(traffic.collectives, 1);
  return traffic;
}

Traffic estimate_merge(const Mesh& mesh, AxisSet axes, std::int64_t bytes) {
  const Positions positions(mesh);
  const auto rounds = merge_rounds(0, positions.count(axes));
  if (rounds.empty()) return {};
  int messages = 0;
  for (const MergeRound& round : rounds) messages += static_cast<int>(round.senders.size()) - 1;
  return {1, messages * bytes,
          seconds_for(mesh.device(), positions.corners_share_host(axes),
                      static_cast<int>(rounds.size()), messages, messages * bytes)};
}

double estimate_compute(Device device, double flops, double bytes_touched) {
  const DeviceRates& rates = topology().rates(device);
  return std::max(flops / rates.flops, bytes_touched / rates.memory_bandwidth);
}

}  // namespace tessera
