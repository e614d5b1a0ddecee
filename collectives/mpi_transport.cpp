#include "collectives/mpi_transport.h"

#include <algorithm>

namespace tessera::comm {
namespace {

// MPI counts in `int`.
constexpr std::int64_t kLongestMessage = std::int64_t{1} << 30;

}  // namespace

MpiFlight::~MpiFlight() {
  for (MPI_Request& request : requests_) {
    if (request == MPI_REQUEST_NULL) continue;
    MPI_Cancel(&request);
    MPI_Request_free(&request);
  }
}

MPI_Request* MpiFlight::add(const Meeting& meeting) {
  meetings_.push_back(meeting);
  return &requests_.emplace_back(MPI_REQUEST_NULL);
}

bool MpiFlight::is_done() {
  while (done_ < requests_.size() && has_ended(requests_[done_])) ++done_;
  return done_ == requests_.size();
}

std::vector<Meeting> MpiFlight::awaited() {
  std::vector<Meeting> awaited;
  for (std::size_t i = done_; i < requests_.size(); ++i) {
    if (!has_ended(requests_[i])) awaited.push_back(meetings_[i]);
  }
  std::sort(awaited.begin(), awaited.end(),
            [](const Meeting& a, const Meeting& b) { return a.peer < b.peer; });
  awaited.erase(std::unique(awaited.begin(), awaited.end(),
                            [](const Meeting& a, const Meeting& b) { return a.peer == b.peer; }),
                awaited.end());
  return awaited;
}

void MpiFlight::finish() {
  watch_.wait([&] { return is_done(); }, [&] { return awaited(); });
}

MpiTransport::MpiTransport(MPI_Comm job, const Ledger& ledger, Watch& watch)
    : communicator_(job), ledger_(ledger), watch_(watch) {
  int* highest_tag = nullptr;
  int is_known = 0;
  check_mpi(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &highest_tag, &is_known));
  // The standard promises 15 bits. Open MPI has 23 to 31.
  tag_count_ = (is_known != 0 ? std::uint64_t(*highest_tag) : 32767) + 1;
}

std::unique_ptr<MpiFlight> MpiTransport::post(Messages sends, Messages receives) {
  auto flight = std::make_unique<MpiFlight>(watch_);
  const auto post_all = [&](Messages messages, auto call) {
    for (const Message& message : messages) {
      const Meeting& meeting = ledger_.last_meeting(message.peer);
      const int tag = static_cast<int>(meeting.hash % tag_count_);
      for (std::int64_t done = 0; done < message.bytes; done += kLongestMessage) {
        const int count = static_cast<int>(std::min(message.bytes - done, kLongestMessage));
        check_mpi(call(message.data + done, count, MPI_BYTE, message.peer, tag, communicator_,
                       flight->add(meeting)));
      }
    }
  };
  // A receive may at once let the peer start a long message. The answer to a send that came after
  // it would queue behind that, and the two directions of a TCP link would take turns.
  post_all(sends, MPI_Isend);
  post_all(receives, MPI_Irecv);
  return flight;
}

}  // namespace tessera::comm
