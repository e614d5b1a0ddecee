#pragma once

#include <tessera/extend/array.h>

#include <atomic>
#include <future>

#include "src/io/checkpoint/folder.h"
#include "src/io/checkpoint/manifest.h"
#include "src/io/team.h"

namespace tessera::io {

// One rank's share of a save, on threads that use nothing but the file system. The leader sees
// there when every rank's file is complete, and publishes the checkpoint.
class BackgroundSave {
 public:
  // `draft` is a new folder, and `pieces` the bytes of this rank's file. `folder` is null but on
  // the leader.
  BackgroundSave(std::string draft, Manifest manifest, Array pieces,
                 const CheckpointFolder* folder);
  // Without `finish`, the job may be ending: it gives the save a moment, and then cancels it.
  ~BackgroundSave();
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;

  std::int64_t step() const { return manifest_.step; }
  // All ranks call it. Returns when the checkpoint has appeared, or throws when its files are gone.
  void finish(const Team& team);

 private:
  void write() const;
  void publish_when_complete(const std::future<void>& all_are_done) const;
  void stop_looking();

  const std::string draft_;
  const Manifest manifest_;
  const Array pieces_;
  const CheckpointFolder* folder_;
  std::atomic<bool> is_cancelled_ = false;
  std::promise<void> all_are_done_;
  std::future<void> written_;
  std::future<void> published_;
};

}  // namespace tessera::io
