#include "strategies/redistribution_report.h"

#include <tessera/error.h>

#include <algorithm>
#include <limits>

#include "strategies/itinerary.h"

namespace tessera {
namespace {

using namespace routing;

// A rank's plan takes time in proportion to the mesh, so this over the mesh's size is how many of
// them are made to settle the rounding of uneven shares.
constexpr int kPlannedRanks = 1 << 13;

std::int64_t checked_sum(std::int64_t a, std::int64_t b) {
  require(a <= std::numeric_limits<std::int64_t>::max() - b,
          "this redistribution moves more than 2^63 bytes");
  return a + b;
}

std::int64_t total_bytes(const Leg& leg) {
  std::int64_t total = 0;
  const int size = leg.to.layout.mesh().size();
  for (int position = 0; position < size; ++position) {
    total = checked_sum(total, leg.bytes_received(position));
  }
  return total;
}

std::string first_step(const Leg& leg) {
  const Mesh& mesh = leg.from.layout.mesh();
  if (!leg.moves_data()) return "each rank keeps what it needs of its own part; nothing is sent";
  if (!leg.is_one_mesh) {
    return "each rank of the new mesh gets what it lacks from the nearest holder in the old one";
  }
  const AxisSet resharded = leg.source.sharded & leg.crossed_axes();
  if (leg.reduced == 0) {
    const char* pattern = (resharded & leg.target.sharded) == 0 ? "all-gather" : "all-to-all";
    return fmt::format("{} along {}: each rank gets what it lacks from the nearest holder", pattern,
                       name_axes(mesh, resharded));
  }
  const bool is_repeated = (leg.reduced & leg.target.replicated & ~leg.scattered) != 0;
  return fmt::format("{} of {} along {}: each rank combines the {} parts of {}",
                     is_repeated ? "all-reduce in one round" : "reduce-scatter",
                     *leg.from.layout.pending(), name_axes(mesh, leg.reduced),
                     leg.source.count(leg.reduced),
                     leg.swapped_axes() != 0 ? "its share" : "what it needs");
}

void describe(const Leg& leg, std::vector<std::string>& steps) {
  const Mesh& mesh = leg.to.layout.mesh();
  steps.push_back(first_step(leg));
  if (leg.from.numel() == 0) return;
  if (leg.swapped_axes() != 0) {
    steps.push_back("all-gather of the combined shares along " +
                    name_axes(mesh, leg.swapped_axes()));
  }
  if (const AxisSet kept = leg.kept_by_holder | leg.kept_by_first; kept != 0) {
    steps.push_back(
        fmt::format("along {}, one rank keeps each element and the others hold the identity of {}",
                    name_axes(mesh, kept), *leg.to.layout.pending()));
  }
}

// Figures for each rank of the job, added up over the legs.
class Tally {
 public:
  void hold(const TensorSpec& spec) {
    const Grid grid(spec);
    const int size = spec.layout.mesh().size();
    for (int position = 0; position < size; ++position) {
      at(grid.rank_at(position)).held += grid.box(position).shape.numel() * size_of(spec.held);
    }
  }

  void add(const Leg& leg, RedistributionReport& report) {
    hold(leg.to);
    describe(leg, report.steps);
    if (!leg.moves_data()) return;
    std::int64_t total = 0;
    const int size = leg.to.layout.mesh().size();
    for (int position = 0; position < size; ++position) {
      const std::int64_t bytes = leg.bytes_received(position);
      at(leg.target.rank_at(position)).received += bytes;
      total = checked_sum(total, bytes);
    }
    report.total_bytes = checked_sum(report.total_bytes, total);
    report.lower_bound_bytes +=
        leg.reduced == 0 ? total : total_bytes(Leg(leg.from, leg.to, Leg::Aim::fewest_bytes));
    const Load load(leg);
    const int rounds_at_once = leg.swapped_axes() != 0 ? 2 : 1;
    staging_ = std::max(staging_,
                        rounds_at_once * std::min(load.bytes_out + load.bytes_in, kStagingBytes));
  }

  // Replaces the figures of the ranks that receive most with those of their own plans.
  void settle(const Leg& leg) {
    std::vector<int> ranks = leg.to.layout.mesh().ranks();
    const auto planned =
        ranks.begin() + std::clamp<std::int64_t>(kPlannedRanks / ranks.size(), 1, ranks.size());
    std::partial_sort(ranks.begin(), planned, ranks.end(), [&](int a, int b) {
      return std::pair(-ranks_[a].received, a) < std::pair(-ranks_[b].received, b);
    });
    for (auto rank = ranks.begin(); rank != planned; ++rank) {
      ranks_[*rank].received = Itinerary(leg, *rank).bytes_received;
    }
  }

  void finish(RedistributionReport& report) const {
    for (const Figures& rank : ranks_) {
      report.bytes_received = std::max(report.bytes_received, rank.received);
      report.peak_bytes = std::max(report.peak_bytes, rank.held + staging_);
    }
  }

 private:
  struct Figures {
    std::int64_t held = 0;
    std::int64_t received = 0;
  };

  Figures& at(std::size_t rank) {
    if (rank >= ranks_.size()) ranks_.resize(rank + 1);
    return ranks_[rank];
  }

  std::vector<Figures> ranks_;
  std::int64_t staging_ = 0;
};

}  // namespace

RedistributionReport report_redistribution(const TensorSpec& from, const TensorSpec& to) {
  const Traffic traffic = estimate_redistribution(from, to);
  RedistributionReport report;
  report.collectives = traffic.collectives;
  report.seconds = traffic.seconds;

  const Spec middle = waypoint(from, to);
  const Leg first(from, middle ? *middle : to);
  Tally tally;
  tally.hold(from);
  tally.add(first, report);
  if (first.scattered != 0 && first.moves_data()) tally.settle(first);
  if (middle) tally.add(Leg(*middle, to), report);
  tally.finish(report);
  return report;
}

}  // namespace tessera
