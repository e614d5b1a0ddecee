#include "collectives/shared_channel.h"

#include <tessera/memory.h>

#include <atomic>
#include <cstring>

#include "src/array/backend.h"
#include "src/array/elementwise.h"
#include "strategies/itinerary.h"

namespace tessera::comm {
namespace {

using cpu::MemoryFile;
using cpu::round_up;

constexpr std::int64_t kLine = 64;
constexpr std::int64_t kPage = 4096;
// Below this, a copy costs less than waiting until the piece has been read.
constexpr std::int64_t kSmallestLoan = 32 << 10;
// Marks a place in an outbox that holds not a piece, but its offset in the file and its strides.
constexpr std::uint32_t kIsLoan = 1;

// Where every piece goes through an outbox, that has to stay in cache.
std::int64_t round_bytes_if(bool lends) { return lends ? routing::kStagingBytes : 256 << 10; }

bool holds_for_all(bool holds, MPI_Comm host) {
  check_mpi(MPI_Allreduce(MPI_IN_PLACE, &holds, 1, MPI_C_BOOL, MPI_LAND, host));
  return holds;
}

// Announces a round to one reader, in one cache line.
struct alignas(2 * kLine) Notice {
  std::atomic<std::uint64_t> count;  // Of the notices to this reader so far. Written last.
  std::uint64_t hash;
  std::uint64_t notices_read;  // Of the reader's own, which mostly spares it a look at the counter.
  Fault fault;
  // Where in the outbox its first array lies, and a table of where all of them do.
  std::uint32_t first;
  std::uint32_t table;
};

struct alignas(2 * kLine) Counter {
  std::atomic<std::uint64_t> value;
};

// A round may hold both phases of a reduction.
std::int64_t slot_bytes(int ranks, bool lends) {
  return round_up(2 * (round_bytes_if(lends) + SharedChannel::slack(ranks, kMaxRank)), kPage);
}

}  // namespace

// What a rank writes for one other. A rank's segment holds a counter for the host's last word, a
// mailbox for each rank of the host, and its outbox.
struct SharedChannel::Mailbox {
  std::array<Notice, kSlots> notices;
  Counter notices_read;
  // What the notices up to this one have lent may have been overwritten since.
  Counter notices_withdrawn;

  static std::int64_t bytes_before_outbox(int ranks) {
    return round_up(sizeof(Counter) + ranks * sizeof(Mailbox), kPage);
  }
};

struct SharedChannel::Neighbour {
  int rank = 0;
  std::byte* segment = nullptr;
  Array outbox;
  Mailbox* to = nullptr;
  const Mailbox* from = nullptr;
  std::uint64_t notices_written = 0;
  std::uint64_t notices_read = 0;
  // How many of those written it is known to have read.
  std::uint64_t notices_acknowledged = 0;

  // The notice, and the meeting, that last told it of each of this rank's slots.
  std::array<std::uint64_t, kSlots> slot_notice = {};
  std::array<Meeting, kSlots> slot_meeting = {};

  // This round.
  std::vector<std::uint32_t> offsets;
  bool is_sender = false;
  Meeting meeting;
  const Notice* notice = nullptr;
  int arrays_read = 0;
  bool has_lent = false;
};

std::int64_t SharedChannel::slack(int group_size, int dimensions) {
  // Each peer gets one piece, which is fewer than two boxes for each dimension.
  return group_size * (2 * dimensions + 2) * 2 * kLine;
}

std::unique_ptr<SharedChannel> SharedChannel::open(MPI_Comm host, const std::vector<int>& ranks,
                                                   Watch& watch) {
  const int size = static_cast<int>(ranks.size());
  const bool lends = holds_for_all(MemoryFile::own().can_hold_blocks(), host);
  const std::int64_t bytes = Mailbox::bytes_before_outbox(size) + kSlots * slot_bytes(size, lends);
  std::vector offers(size, PeerMemory::offer(bytes));
  check_mpi(MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, offers.data(), sizeof(offers[0]),
                          MPI_BYTE, host));
  auto memory = std::make_unique<PeerMemory>(offers, bytes);
  if (!holds_for_all(memory->is_complete(), host)) return nullptr;
  MemoryFile::own().set_holds_blocks(lends);
  // The blocks that it has cached could not be lent.
  empty_cache(Device::cpu);
  return std::unique_ptr<SharedChannel>(new SharedChannel(std::move(memory), ranks, lends, watch));
}

SharedChannel::SharedChannel(std::unique_ptr<PeerMemory> memory, const std::vector<int>& ranks,
                             bool lends, Watch& watch)
    : memory_(std::move(memory)),
      lends_(lends),
      round_bytes_(round_bytes_if(lends)),
      watch_(watch),
      slot_bytes_(slot_bytes(static_cast<int>(ranks.size()), lends)),
      neighbours_(ranks.size()),
      local_rank_of_(this_process.world_size),
      self_(&neighbours_[this_process.local_rank]) {
  const int size = static_cast<int>(ranks.size());
  for (int local = 0; local < size; ++local) {
    Neighbour& neighbour = neighbours_[local];
    neighbour.rank = ranks[local];
    neighbour.segment = memory_->segment(local);
    neighbour.outbox = Array::borrowed(neighbour.segment + Mailbox::bytes_before_outbox(size),
                                       {kSlots * slot_bytes_}, u8, Device::cpu);
    local_rank_of_[ranks[local]] = local;
  }
  const auto mailboxes = [](const Neighbour& owner) {
    return reinterpret_cast<Mailbox*>(owner.segment + sizeof(Counter));
  };
  for (int local = 0; local < size; ++local) {
    neighbours_[local].to = mailboxes(*self_) + local;
    neighbours_[local].from = mailboxes(neighbours_[local]) + this_process.local_rank;
  }
}

SharedChannel::~SharedChannel() { MemoryFile::own().set_holds_blocks(false); }

bool SharedChannel::claim_last_word() {
  return reinterpret_cast<Counter*>(neighbours_[0].segment)->value.fetch_add(1) == 0;
}

void SharedChannel::end_collective() noexcept {
  forget_round();
  if (lent_.empty()) return;
  for (const Neighbour& reader : neighbours_) {
    reader.to->notices_withdrawn.value.store(reader.notices_written, std::memory_order_relaxed);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  lent_.clear();
}

void SharedChannel::wait_for_slot(int slot) {
  for (const Neighbour* reader : readers_[slot]) {
    if (reader->notices_acknowledged >= reader->slot_notice[slot]) continue;
    watch_.wait(
        [&] {
          return reader->from->notices_read.value.load(std::memory_order_acquire) >=
                 reader->slot_notice[slot];
        },
        [&] { return std::vector{reader->slot_meeting[slot]}; });
  }
  readers_[slot].clear();
}

std::int64_t SharedChannel::reserve(std::int64_t bytes) {
  require(used_ + bytes <= slot_bytes_, "a round of {} bytes does not fit the outbox of {}",
          used_ + bytes, slot_bytes_);
  const std::int64_t offset = slot_ * slot_bytes_ + used_;
  used_ += round_up(bytes, kLine);
  return offset;
}

std::uint32_t SharedChannel::put(Array part) {
  const std::optional<std::int64_t> in_file =
      part.nbytes() >= kSmallestLoan ? MemoryFile::own().offset_of(part.data()) : std::nullopt;
  if (!in_file) {
    const std::int64_t place = reserve(part.nbytes());
    kernels::copy(self_->outbox.reinterpret(part.dtype(), part.shape(), place), part);
    return place;
  }
  const std::int64_t place = reserve((1 + part.rank()) * sizeof(std::int64_t));
  auto* loan = reinterpret_cast<std::int64_t*>(self_->outbox.data() + place);
  loan[0] = *in_file;
  std::copy(part.strides().begin(), part.strides().end(), loan + 1);
  lent_.push_back(std::move(part));
  return place | kIsLoan;
}

Array SharedChannel::take(Neighbour& sender, std::uint32_t place, const Array& like) {
  if ((place & kIsLoan) == 0) return sender.outbox.reinterpret(like.dtype(), like.shape(), place);
  sender.has_lent = true;
  const auto* loan = reinterpret_cast<const std::int64_t*>(sender.outbox.data() + place - kIsLoan);
  return memory_->view(local_rank_of_[sender.rank], loan[0], like,
                       Dims(loan + 1, loan + 1 + like.rank()));
}

void SharedChannel::send(std::span<const int> peers, Array part) {
  if (receivers_.empty()) wait_for_slot(slot_);
  const std::uint32_t offset = put(std::move(part));
  for (const int peer : peers) {
    Neighbour& receiver = neighbours_[local_rank_of_[peer]];
    if (receiver.offsets.empty()) receivers_.push_back(&receiver);
    receiver.offsets.push_back(offset);
  }
}

void SharedChannel::add_incoming(int peer, Array array, bool is_expected) {
  Neighbour& sender = neighbours_[local_rank_of_[peer]];
  if (!sender.is_sender) senders_.push_back(&sender);
  sender.is_sender = true;
  incoming_.push_back({&sender, std::move(array), is_expected});
}

void SharedChannel::receive(int peer, Array into) { add_incoming(peer, std::move(into), false); }

void SharedChannel::expect(int peer, const Shape& shape, DType dtype) {
  add_incoming(peer, Array::without_data(shape, {}, dtype, Device::cpu), true);
}

void SharedChannel::start() {
  handshake_.start_round();
  const Fault fault = peek_fault();
  for (Neighbour* receiver : receivers_) {
    const Meeting& meeting = handshake_.meet(receiver->rank);
    const std::uint64_t count = ++receiver->notices_written;
    Notice& notice = receiver->to->notices[count % kSlots];
    if (receiver->offsets.size() > 1) {
      const std::int64_t bytes = std::ssize(receiver->offsets) * sizeof(std::uint32_t);
      notice.table = static_cast<std::uint32_t>(reserve(bytes));
      std::memcpy(self_->outbox.data() + notice.table, receiver->offsets.data(), bytes);
    }
    notice.hash = meeting.hash;
    notice.notices_read = receiver->notices_read;
    notice.fault = fault;
    notice.first = receiver->offsets[0];
    notice.count.store(count, std::memory_order_release);
    receiver->slot_notice[slot_] = count;
    receiver->slot_meeting[slot_] = meeting;
  }
  for (Neighbour* sender : senders_) sender->meeting = handshake_.meet(sender->rank);
  if (receivers_.empty()) return;
  readers_[slot_] = receivers_;
  slot_ = (slot_ + 1) % kSlots;
}

void SharedChannel::wait_for_notice(Neighbour& sender) {
  const auto has_notice = [](const Neighbour& from) {
    const std::uint64_t count = from.notices_read + 1;
    const Notice& notice = from.from->notices[count % kSlots];
    return notice.count.load(std::memory_order_acquire) == count &&
           notice.hash == from.meeting.hash;
  };
  watch_.wait([&] { return has_notice(sender); },
              [&] {
                std::vector<Meeting> awaited;
                for (const Neighbour* other : senders_) {
                  if (other->notice == nullptr && !has_notice(*other)) {
                    awaited.push_back(other->meeting);
                  }
                }
                return awaited;
              });
  sender.notice = &sender.from->notices[++sender.notices_read % kSlots];
  sender.notices_acknowledged = sender.notice->notices_read;
  if (sender.notice->fault.kind != Fault::none) adopt_fault(sender.notice->fault);
}

std::span<const Array> SharedChannel::finish() {
  for (const Incoming& item : incoming_) {
    Neighbour& sender = *item.sender;
    if (sender.notice == nullptr) wait_for_notice(sender);
    const int index = sender.arrays_read++;
    const std::uint32_t offset =
        index == 0 ? sender.notice->first
                   : sender.outbox.data<std::uint32_t>()[sender.notice->table / 4 + index];
    Array arrived = take(sender, offset, item.array);
    if (item.is_expected) {
      expected_.push_back(std::move(arrived));
    } else {
      kernels::copy(item.array, arrived);
    }
  }
  return expected_;
}

// A lender that has left with an exception has not waited for this rank to read.
void SharedChannel::check_loans() {
  std::atomic_thread_fence(std::memory_order_acquire);
  for (const Neighbour* sender : senders_) {
    if (sender->has_lent && sender->from->notices_withdrawn.value.load(std::memory_order_relaxed) >=
                                sender->notices_read) {
      watch_.give_up_on(sender->meeting);
    }
  }
}

// What was lent may be written as soon as the round is over.
void SharedChannel::end_round() {
  check_loans();
  forget_round();
  memory_->trim();
  if (lent_.empty()) return;
  wait_for_slot((slot_ + kSlots - 1) % kSlots);
  lent_.clear();
}

void SharedChannel::forget_round() {
  for (Neighbour* sender : senders_) {
    sender->to->notices_read.value.store(sender->notices_read, std::memory_order_release);
    sender->is_sender = false;
    sender->notice = nullptr;
    sender->arrays_read = 0;
    sender->has_lent = false;
  }
  for (Neighbour* receiver : receivers_) receiver->offsets.clear();
  used_ = 0;
  receivers_.clear();
  senders_.clear();
  incoming_.clear();
  expected_.clear();
}

}  // namespace tessera::comm
