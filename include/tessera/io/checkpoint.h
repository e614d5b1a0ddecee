#pragma once

#include <tessera/io/stored.h>
#include <tessera/named.h>
#include <tessera/random.h>
#include <tessera/tensor.h>

#include <memory>
#include <string_view>
#include <variant>
#include <vector>

/// Checkpoints that all ranks write in the background, and that load on any other mesh.
///
///     ts::State state;
///     state.add("model", parameters.named()).add("optimizer", optimizer.state());
///     state.add("data.position", &position);
///     ts::Checkpoints checkpoints("runs/first");
///     for (auto step = checkpoints.resume(state).value_or(0) + 1; step <= steps; ++step) {
///       ...
///       if (step % 100 == 0) checkpoints.save(step, state);
///     }
namespace tessera {

/// Names for what a program saves. It refers to tensors and variables and copies none, so saving
/// takes their values of that moment, and loading overwrites them in place.
///
/// All ranks give the same names. Plain tensors, numbers and texts must be equal on all ranks.
/// Generators may differ; a rank that the saving job did not have then keeps its own.
class State {
 public:
  using Item = std::variant<Tensor, std::int64_t*, double*, std::string*, Generator*>;

  /// Holds `mesh_generator()` as `random.mesh` and `plain_generator()` as `random.plain`.
  State();
  /// Holds nothing, not even those generators.
  static State empty();

  /// Throws if the name is taken. A variable must outlive the calls that this state is passed to.
  State& add(std::string name, Item item);
  /// Each tensor as `prefix.name`, or under its own name if `prefix` is empty.
  State& add(std::string_view prefix, const NamedTensors& tensors);

  /// In the order in which they were added.
  const std::vector<std::pair<std::string, Item>>& items() const { return items_; }

 private:
  std::vector<std::pair<std::string, Item>> items_;
};

struct RestoreOptions {
  /// Whether the checkpoint may hold more than the state names, as when only weights are wanted.
  bool allow_unused = false;
};

/// One finished checkpoint. A cheap, immutable handle.
class Checkpoint {
 public:
  /// `path` is a checkpoint, or a folder of them, which stands for its newest. Checks the manifest,
  /// reads no tensor and sends nothing.
  explicit Checkpoint(const std::string& path);

  /// Its own folder.
  const std::string& path() const;
  /// The step that it was saved at.
  std::int64_t step() const;
  /// In the order in which they were saved.
  const std::vector<StoredTensor>& tensors() const;
  /// Whether it holds a tensor, a number, a text or a generator of that name.
  bool contains(std::string_view name) const;
  /// A saved variable. These throw if there is none of that name and kind.
  std::int64_t integer(std::string_view name) const;
  double real(std::string_view name) const;
  const std::string& text(std::string_view name) const;

  /// Overwrites `state`, whatever its meshes and devices. Names, shapes and dtypes must match. All
  /// ranks call it. Each first checks the bytes that it needs, so that a damaged or mismatched
  /// checkpoint throws on all of them before anything changes.
  void load(const State& state, const RestoreOptions& options = {},
            CallSite site = CallSite::here()) const;
  /// Checks every byte, on this rank alone. Throws, naming the first file and tensor at fault.
  void verify() const;

 private:
  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

struct CheckpointsOptions {
  /// How many to keep, at least 1. An older one goes only when a newer one is complete.
  int keep = 2;
};

/// A folder of checkpoints, which the ranks share, and which no other job may write meanwhile.
/// All ranks make each call, and each call fails on all of them or on none.
class Checkpoints {
 public:
  /// Makes the folder if need be, and clears what an interrupted save left.
  explicit Checkpoints(const std::string& folder, const CheckpointsOptions& options = {},
                       CallSite site = CallSite::here());
  /// Calls `wait`. If an exception is passing, it only finishes this rank's writing.
  ~Checkpoints() noexcept(false);
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;

  /// The newest checkpoint, if there is one. Calls `wait` first.
  std::optional<Checkpoint> latest(CallSite site = CallSite::here());
  /// Loads the newest checkpoint and returns its step; nothing if there is none. A damaged one is
  /// an error, which names the one before it.
  std::optional<std::int64_t> resume(const State& state, const RestoreOptions& options = {},
                                     CallSite site = CallSite::here());

  /// Calls `wait`, copies this rank's share of `state` to the host, and returns while a thread
  /// writes it. The checkpoint appears once all ranks' bytes are on disk. `step` may not be below
  /// that of the newest checkpoint.
  void save(std::int64_t step, const State& state, CallSite site = CallSite::here());
  /// Returns when the last save has appeared. If it failed, removes its files and throws its cause.
  void wait(CallSite site = CallSite::here());

 private:
  class Writer;
  std::unique_ptr<Writer> writer_;
};

}  // namespace tessera
