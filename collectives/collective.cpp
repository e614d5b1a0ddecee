#include "collectives/collective.h"

#include <numeric>

#include "collectives/checks.h"
#include "collectives/job.h"
#include "collectives/log.h"
#include "collectives/remark.h"
#include "src/layout/hash.h"
#include "strategies/cost.h"
#include "strategies/topology.h"

namespace tessera {
namespace comm {
namespace {

// Moves nothing.
class DryChannel final : public Channel {
 public:
  explicit DryChannel(Device device) : device_(device) {}

  void send(std::span<const int> /*peers*/, Array /*part*/) override {}
  void receive(int /*peer*/, Array /*into*/) override {}
  void expect(int /*peer*/, const Shape& shape, DType dtype) override {
    expected_.emplace_back(shape, dtype, device_);
  }
  void start() override {}
  std::span<const Array> finish() override { return expected_; }
  void end_round() override { expected_.clear(); }

 private:
  Device device_;
  std::vector<Array> expected_;
};

Job& job_for(const Group& group) {
  Job* job = Job::current();
  require(job != nullptr,
          "a collective of {} ranks needs a running job: call it within `tessera::run`, under "
          "mpirun",
          group.size());
  check_thread();
  job->watch.check_health();
  return *job;
}

void fill_in(Entry& entry, const Terms& terms) {
  if (entry.subject != terms.subject) entry.subject = terms.subject;
  entry.others = terms.others;
  entry.pattern = mix(terms.subject->hash, terms.others_hash);
  entry.dtype.reset();
  if (terms.each != nullptr) {
    entry.dtype = terms.each->dtype();
    entry.shape = terms.each->shape();
    entry.pattern = mix_all(mix(entry.pattern, static_cast<int>(*entry.dtype)), entry.shape);
  }
  entry.lineage = terms.lineage;
  entry.caller = current_caller();
  // Not `clear`, after which every entry would in time keep room for the longest.
  if (!entry.remark.empty()) std::string().swap(entry.remark);
  if (Remark::current() != nullptr) entry.remark = *Remark::current();
}

}  // namespace

constinit CommStats counted;

Counting::Counting(const Group& group, const Observer::Summaries& summaries)
    : summaries_(summaries) {
  if (group.size() > 1) ++counted.collectives;
}

Counting::~Counting() {
  const CommStats own = counted - before_;
  if (Observer::current() == nullptr || own.collectives == 0) return;
  Observer::current()->on_collective({own.bytes_sent, own.bytes_received, {}, summaries_});
}

void check_thread() {
  const Job* job = Job::current();
  require(job == nullptr || job->is_own_thread(),
          "collectives must come from the thread that started the job, so that all ranks make them "
          "in one order");
}

Group make_group(std::vector<int> ranks) {
  Group group;
  group.index =
      static_cast<int>(std::find(ranks.begin(), ranks.end(), this_process.rank) - ranks.begin());
  group.hash = mix_all(0, ranks);
  group.is_on_one_host = std::all_of(ranks.begin(), ranks.end(),
                                     [&](int rank) { return host_of(rank) == host_of(ranks[0]); });
  group.ranks = std::move(ranks);
  return group;
}

const Group& world_group() {
  thread_local Group world;
  thread_local std::uint64_t version = 0;
  if (world.size() != this_process.world_size || world.index != this_process.rank ||
      version != cost_model_version()) {
    std::vector<int> ranks(this_process.world_size);
    std::iota(ranks.begin(), ranks.end(), 0);
    world = make_group(std::move(ranks));
    version = cost_model_version();
  }
  return world;
}

bool Collective::can_share_memory(const Group& group, Device device) {
  const Job* job = Job::current();
  return device == Device::cpu && group.is_on_one_host && job != nullptr && job->shared;
}

std::int64_t Collective::shared_round_bytes() {
  const Job* job = Job::current();
  return job != nullptr && job->shared ? job->shared->round_bytes() : 0;
}

std::int64_t Collective::shared_slack(const Group& group, int dimensions) {
  return SharedChannel::slack(group.size(), dimensions);
}

Collective::Collective(const Group& group, Device device, const Terms& terms)
    : stats_(terms.is_counted ? counted : uncounted_) {
  if (this_process.dry_run || group.size() == 1) {
    own_channel_ = std::make_unique<DryChannel>(device);
    channel_ = own_channel_.get();
    return;
  }
  Job& job = job_for(group);
  if (Observer::current() != nullptr)
    observed_ = {group.hash, device, std::chrono::steady_clock::now()};
  // A transport's first use of a group is a collective of its own, and comes before this one.
  Transport& transport = job.transport(device);
  transport.open(group);

  Entry& entry = job.ledger.add();
  fill_in(entry, terms);
  if (is_logged(LogLevel::debug)) {
    const std::string scope = Scope::current();
    log_at(LogLevel::debug, "{}{}{}", to_string(entry), scope.empty() ? "" : " in ", scope);
  }
  const Handshake handshake(job.ledger, mix(entry.pattern, entry.lineage));
  if (terms.fits_shared_memory && can_share_memory(group, device)) {
    job.shared->begin_collective(handshake);
    channel_ = job.shared.get();
  } else {
    own_channel_ = std::make_unique<StagedChannel>(device, group, handshake, transport,
                                                   job.open_checks, job.watch);
    channel_ = own_channel_.get();
  }
}

Collective::~Collective() {
  if (!own_channel_) static_cast<SharedChannel*>(channel_)->end_collective();
  if (observed_ && Observer::current() != nullptr && std::uncaught_exceptions() == 0)
    Observer::current()->on_exchange(*observed_);
}

void Collective::send(std::span<const int> peers, Array part) {
  stats_.bytes_sent += part.nbytes() * std::ssize(peers);
  channel_->send(peers, std::move(part));
}

void Collective::receive(int peer, Array into) {
  stats_.bytes_received += into.nbytes();
  channel_->receive(peer, std::move(into));
}

void Collective::expect(int peer, const Shape& shape, DType dtype) {
  stats_.bytes_received += shape.numel() * size_of(dtype);
  channel_->expect(peer, shape, dtype);
}

void Collective::exchange() {
  start();
  finish();
  end_round();
}

}  // namespace comm

void wait_until(const std::function<bool()>& is_ready, std::string_view what) {
  comm::Job* job = comm::Job::current();
  require(job != nullptr, "waiting for {} needs a running job", what);
  job->watch.wait(
      is_ready, [&] { return job->open_checks.awaited(); }, what);
}

void await_transfers() {
  comm::Job* job = comm::Job::current();
  if (job != nullptr && job->is_own_thread()) job->drain();
}

void check_before_read() {
  if (this_process.dry_run) return;
  await_transfers();
  synchronize_devices();
  throw_if_faulted();
}

}  // namespace tessera
