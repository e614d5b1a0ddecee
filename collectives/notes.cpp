#include "collectives/notes.h"

#include <sched.h>

#include "src/layout/process.h"

namespace tessera::comm {

Note& Note::put(std::uint64_t number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof(number));
  return *this;
}

Note& Note::put(std::string_view text) {
  put(text.size()).bytes.append(text);
  return *this;
}

std::uint64_t Note::take_number() {
  std::uint64_t number = 0;
  taken += bytes.copy(reinterpret_cast<char*>(&number), sizeof(number), taken);
  return number;
}

std::string Note::take_text() {
  const std::uint64_t size = take_number();
  std::string text = bytes.substr(taken, size);
  taken += text.size();
  return text;
}

NotePost::NotePost(MPI_Comm job) { check_mpi(MPI_Comm_dup(job, &communicator_)); }

void NotePost::send(int peer, const Note& note) {
  Outgoing& item = outgoing_.emplace_back(Outgoing{note.bytes});
  check_mpi(MPI_Issend(item.bytes.data(), static_cast<int>(item.bytes.size()), MPI_BYTE, peer,
                       note.kind, communicator_, &item.request));
}

void NotePost::send_to_all(const Note& note) {
  for (int peer = 0; peer < this_process.world_size; ++peer) {
    if (peer != this_process.rank) send(peer, note);
  }
}

std::optional<Note> NotePost::poll() {
  while (!outgoing_.empty() && has_ended(outgoing_.front().request)) outgoing_.pop_front();
  int has_arrived = 0;
  MPI_Status status;
  check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, communicator_, &has_arrived, &status));
  if (has_arrived == 0) return std::nullopt;
  int size = 0;
  check_mpi(MPI_Get_count(&status, MPI_BYTE, &size));
  Note note = {static_cast<Note::Kind>(status.MPI_TAG), status.MPI_SOURCE, std::string(size, '\0')};
  check_mpi(MPI_Recv(note.bytes.data(), size, MPI_BYTE, note.sender, note.kind, communicator_,
                     MPI_STATUS_IGNORE));
  return note;
}

void NotePost::close() {
  const auto discard = [&] {
    if (!poll()) sched_yield();
  };
  while (!outgoing_.empty()) discard();
  MPI_Request all_delivered = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(communicator_, &all_delivered));
  while (!has_ended(all_delivered)) discard();
  check_mpi(MPI_Comm_free(&communicator_));
}

}  // namespace tessera::comm
