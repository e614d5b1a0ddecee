#include "collectives/ledger.h"

#include "src/layout/hash.h"

namespace tessera::comm {

Subject::Subject(std::string words) : words(std::move(words)), hash(hash_bytes(this->words)) {}

std::string to_string(const Entry& entry) {
  std::string what = entry.subject->words;
  if (entry.dtype) what += fmt::format(", {}{} from each rank", *entry.dtype, entry.shape);
  if (entry.others > 0) what += fmt::format(", and {} more tensors", entry.others);
  if (!entry.remark.empty()) what += ", " + entry.remark;
  const Caller& caller = entry.caller;
  if (caller.op.empty()) return what;
  // Not `to_string(caller)`, which adds the scope that is open now.
  return fmt::format("{}{} at {} ({})", caller.is_backward ? "the gradient of " : "", caller.op,
                     caller.site, what);
}

const Entry* Ledger::entry(std::uint64_t serial) const {
  const bool is_kept = serial > 0 && latest_ - serial < entries_.size();
  return is_kept ? &entries_[serial % entries_.size()] : nullptr;
}

const Meeting& Ledger::meet(int peer, std::uint64_t entry, std::uint64_t hash) {
  Peer& other = peers_[peer];
  if (other.round == round_) return other.last;
  other.round = round_;
  other.last = {peer, other.last.number + 1, mix(other.last.hash, hash), entry};
  if (other.earlier.empty()) other.earlier.resize(kMeetingsKept);
  other.earlier[other.last.number % kMeetingsKept] = other.last;
  return other.last;
}

std::vector<Meeting> Ledger::meetings(int peer) const {
  const Peer& other = peers_[peer];
  std::vector<Meeting> kept;
  for (std::uint64_t age = std::min(other.last.number, kMeetingsKept); age > 0; --age) {
    kept.push_back(other.earlier[(other.last.number + 1 - age) % kMeetingsKept]);
  }
  return kept;
}

std::uint64_t Ledger::checksum() const {
  std::uint64_t sum = 0;
  for (const Peer& other : peers_) {
    if (other.last.number == 0) continue;
    const int low = std::min(other.last.peer, this_process.rank);
    const int high = std::max(other.last.peer, this_process.rank);
    sum ^= mix(mix(other.last.hash, low), high);
  }
  return sum;
}

}  // namespace tessera::comm
