#pragma once

#include <vector>

#include "src/io/file.h"

namespace tessera::io {

struct ListedCheckpoint {
  std::int64_t step;
  // How many earlier saves had that step.
  std::int64_t repeat;
  std::string path;

  // NOLINTNEXTLINE(modernize-use-nullptr): it takes the implied comparison with 0 for a pointer.
  auto operator<=>(const ListedCheckpoint&) const = default;
};

// Those in `folder`, sound or not, oldest first.
std::vector<ListedCheckpoint> list_checkpoints(const std::string& folder);

// Whether `path` is a folder with some of a checkpoint's files.
bool is_checkpoint(const std::string& path);

// A folder of checkpoints, locked for the one rank that changes its names. It deletes only files
// that a save makes, and only from a folder that holds no others.
class CheckpointFolder {
 public:
  // Makes the folder if need be, and clears it of unfinished saves.
  CheckpointFolder(const std::string& path, int keep);

  // Where the save `id` is written, hidden, before it appears.
  static std::string draft_path(const std::string& folder, std::uint64_t id);

  // Makes a complete draft the newest checkpoint, and only then removes old ones.
  void publish(const std::string& draft, std::int64_t step) const;
  // What it cannot remove stays hidden, for a later try.
  void discard(const std::string& path) const;

 private:
  void discard_drafts() const;

  std::string path_;
  int keep_;
  File lock_;
};

}  // namespace tessera::io
