#include "src/io/checkpoint/background_save.h"

#include <algorithm>
#include <csignal>

#include "collectives/checks.h"
#include "src/io/checkpoint/rank_file.h"
#include "src/io/paths.h"

namespace tessera::io {
namespace {

using namespace std::chrono_literals;

// The program's signals are for its own threads, and a limit on file sizes becomes an error.
template <class Work>
std::future<void> in_background(Work work) {
  return std::async(std::launch::async, [work = std::move(work)] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    work();
  });
}

// It lists the folder, since NFS remembers for a while that a name was missing.
std::size_t count_rank_files(const std::string& folder) {
  const std::vector<std::string> names = names_in(folder);
  return std::count_if(names.begin(), names.end(),
                       [](const std::string& name) { return RankFile::is_name(name); });
}

}  // namespace

BackgroundSave::BackgroundSave(std::string draft, Manifest manifest, Array pieces,
                               const CheckpointFolder* folder)
    : draft_(std::move(draft)),
      manifest_(std::move(manifest)),
      pieces_(std::move(pieces)),
      folder_(folder),
      written_(in_background([this] { write(); })) {
  if (folder_ == nullptr) return;
  published_ =
      in_background([this, done = all_are_done_.get_future()] { publish_when_complete(done); });
}

BackgroundSave::~BackgroundSave() {
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  if (written_.valid()) written_.wait_until(deadline);
  if (published_.valid()) published_.wait_until(deadline);
  is_cancelled_ = true;
  stop_looking();
}

void BackgroundSave::write() const {
  if (folder_ != nullptr) {
    const std::string text = to_string(manifest_);
    parse_manifest(text);  // What could not be loaded must not replace what can.
    const File file(join_path(draft_, kManifestName), "wbxe");
    file.write_at(0, text.data(), std::ssize(text));
    file.sync();
  }
  RankFile::write(draft_, manifest_.id, rank(),
                  {pieces_.data(), static_cast<std::size_t>(pieces_.nbytes())}, is_cancelled_);
}

void BackgroundSave::publish_when_complete(const std::future<void>& all_are_done) const {
  const int ranks = static_cast<int>(manifest_.file_bytes.size());
  for (auto pause = 1ms; count_rank_files(draft_) < manifest_.file_bytes.size();
       pause = std::min(2 * pause, 100ms)) {
    if (all_are_done.wait_for(pause) == std::future_status::ready) break;
  }
  // A missing file throws here, so after a failure nothing appears.
  for (int writer = 0; writer < ranks; ++writer) const RankFile checked(draft_, manifest_, writer);
  folder_->publish(draft_, manifest_.step);
}

// A promise that is dropped wakes those who wait for it.
void BackgroundSave::stop_looking() { all_are_done_ = {}; }

void BackgroundSave::finish(const Team& team) {
  const std::optional<std::string> own = failure_of([&] { written_.get(); });
  const std::optional<std::string> failure = team.first_failure([&] {
    if (own) throw Error(*own);
  });
  team.together([&] {
    if (folder_ == nullptr) return;
    stop_looking();
    const std::optional<std::string> unpublished = failure_of([&] { published_.get(); });
    if (!unpublished) return;
    folder_->discard(draft_);
    throw Error(failure.value_or(*unpublished));
  });
}

}  // namespace tessera::io
