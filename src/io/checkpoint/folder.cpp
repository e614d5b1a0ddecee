#include "src/io/checkpoint/folder.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <thread>

#include "collectives/checks.h"
#include "src/io/checkpoint/rank_file.h"
#include "src/io/paths.h"

namespace tessera::io {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kStepPrefix = "step-", kDraftPrefix = ".saving-";

std::string name_of(std::int64_t step, std::int64_t repeat) {
  return fmt::format("{}{:08}{}", kStepPrefix, step, repeat > 0 ? fmt::format(".{}", repeat) : "");
}

bool is_saved_name(const std::string& name) {
  return name == kManifestName || RankFile::is_name(name) || RankFile::is_name(name, true);
}

bool holds_only_saved_files(const std::string& path) {
  if (is_link(path)) return false;
  const std::vector<std::string> names = names_in(path);
  return std::all_of(names.begin(), names.end(), is_saved_name);
}

File lock_of(const std::string& folder) {
  require(!has_manifest(folder),
          "'{}' is a checkpoint itself: name the folder that holds it, or open it as a "
          "`Checkpoint`",
          folder);
  make_folder(folder);
  File lock(join_path(folder, ".tessera-lock"), "ae");
  // The ranks of a job that was killed take a moment to end.
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  while (!lock.try_lock()) {
    require(std::chrono::steady_clock::now() < deadline,
            "another job is saving checkpoints in '{}': stop it, or use another folder", folder);
    std::this_thread::sleep_for(20ms);
  }
  return lock;
}

}  // namespace

bool is_checkpoint(const std::string& path) {
  if (!is_folder(path)) return false;
  const std::vector<std::string> names = names_in(path);
  return has_manifest(path) || std::any_of(names.begin(), names.end(), [](const auto& name) {
           return RankFile::is_name(name);
         });
}

std::vector<ListedCheckpoint> list_checkpoints(const std::string& folder) {
  std::vector<ListedCheckpoint> listed;
  for (const std::string& name : names_in(folder)) {
    if (!name.starts_with(kStepPrefix)) continue;
    ListedCheckpoint found{0, 0, join_path(folder, name)};
    const char* end = name.data() + name.size();
    const char* dot = std::from_chars(name.data() + kStepPrefix.size(), end, found.step).ptr;
    if (dot < end) std::from_chars(dot + 1, end, found.repeat);
    // A later format may name its other files differently, and must not be passed over.
    if (name == name_of(found.step, found.repeat) &&
        (is_file(join_path(found.path, kManifestName)) || is_checkpoint(found.path))) {
      listed.push_back(std::move(found));
    }
  }
  std::sort(listed.begin(), listed.end());
  return listed;
}

CheckpointFolder::CheckpointFolder(const std::string& path, int keep)
    : path_(path), keep_(keep), lock_(lock_of(path)) {
  // Its own name must outlast a crash too, but the folder above may be closed to us.
  failure_of([&] { sync_folder(join_path(path_, "..")); });
  discard_drafts();
}

std::string CheckpointFolder::draft_path(const std::string& folder, std::uint64_t id) {
  return join_path(folder, fmt::format("{}{:016x}", kDraftPrefix, id));
}

void CheckpointFolder::publish(const std::string& draft, std::int64_t step) const {
  const std::vector<ListedCheckpoint> older = list_checkpoints(path_);
  std::int64_t repeat = !older.empty() && older.back().step == step ? older.back().repeat : 0;
  while (exists(join_path(path_, name_of(step, repeat)))) ++repeat;
  sync_folder(draft);
  rename_path(draft, join_path(path_, name_of(step, repeat)));
  sync_folder(path_);

  // The save has succeeded, whatever becomes of the rest.
  failure_of([&] {
    discard_drafts();
    int kept = 1;
    std::int64_t last_kept = step;
    for (auto each = older.rbegin(); each != older.rend(); ++each) {
      if (each->step > step || !has_manifest(each->path)) continue;
      if (kept < keep_ && each->step < last_kept) {
        ++kept;
        last_kept = each->step;
      } else {
        discard(each->path);
      }
    }
  });
}

void CheckpointFolder::discard(const std::string& path) const {
  failure_of([&] {
    if (!holds_only_saved_files(path)) return;
    // Renamed first, it is never seen half removed, and can no longer be published.
    const std::string hidden = draft_path(path_, unique_number());
    rename_path(path, hidden);
    for (const std::string& name : names_in(hidden)) {
      if (is_saved_name(name)) unlink(join_path(hidden, name).c_str());
    }
    rmdir(hidden.c_str());
  });
}

void CheckpointFolder::discard_drafts() const {
  for (const std::string& name : names_in(path_)) {
    std::uint64_t id = 0;
    if (!name.starts_with(kDraftPrefix)) continue;
    std::from_chars(name.data() + kDraftPrefix.size(), name.data() + name.size(), id, 16);
    if (draft_path(path_, id) == join_path(path_, name)) discard(join_path(path_, name));
  }
}

}  // namespace tessera::io
