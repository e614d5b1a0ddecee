// Saving: what a program names, and the folder that its checkpoints go to.
#include <tessera/io/checkpoint.h>

#include <algorithm>

#include "collectives/checks.h"
#include "src/array/elementwise.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/views.h"
#include "src/io/checkpoint/background_save.h"
#include "src/io/paths.h"
#include "src/layout/hash.h"

namespace tessera {
namespace {

using io::Team;

// What the ranks must agree on.
std::string describe(const io::VariableRecord& variable) {
  std::string value = "a generator";
  if (const auto* integer = std::get_if<std::int64_t>(&variable.value)) {
    value = std::to_string(*integer);
  } else if (const auto* real = std::get_if<double>(&variable.value)) {
    value = to_string(Scalar(*real));
  } else if (const auto* text = std::get_if<std::string>(&variable.value)) {
    value = fmt::format("a text that hashes to {:016x}", hash_bytes(*text));
  }
  return fmt::format("'{}' as {}", variable.name, value);
}

// Makes each generator that differs between the ranks a list of all theirs.
void gather_generators(const Team& team, std::vector<io::VariableRecord>& variables) {
  std::vector<std::vector<Generator>*> lists;
  std::vector<std::uint64_t> own;
  for (io::VariableRecord& variable : variables) {
    if (auto* list = std::get_if<std::vector<Generator>>(&variable.value)) {
      lists.push_back(list);
      own.insert(own.end(), {list->front().seed, list->front().draws});
    }
  }
  const std::string hash = std::to_string(mix_all(0, own));
  if (!team.any(hash != team.from_leader([&] { return std::string(hash); }))) return;
  const std::vector<std::uint64_t> all = team.gather(own);
  for (std::size_t i = 0; i < lists.size(); ++i) {
    std::vector<Generator>& list = *lists[i] = {};
    for (std::size_t at = 2 * i; at < all.size(); at += own.size()) {
      list.push_back({all[at], all[at + 1]});
    }
    if (std::count(list.begin(), list.end(), list[0]) == std::ssize(list)) list.resize(1);
  }
}

// The manifest of a state as this rank sees it, and a tensor for each of its tensors.
struct Shares {
  Shares(const Team& team, std::int64_t step, const State& state) : manifest(step, world_size()) {
    NamedTensors named;
    std::vector<std::string> lines = {fmt::format("step {}", step)};
    for (const auto& entry : state.items()) {
      const auto take = [&]<class Item>(const Item& item) {
        if constexpr (std::is_same_v<Item, Tensor>) {
          current(named.emplace_back(entry.first, unwrapped(item)).second);
        } else if constexpr (std::is_same_v<Item, Generator*>) {
          manifest.variables.push_back({entry.first, std::vector{*item}});
        } else {
          manifest.variables.push_back({entry.first, *item});
        }
      };
      std::visit(take, entry.second);
    }
    for (const io::VariableRecord& each : manifest.variables) lines.push_back(describe(each));
    const std::vector<bool> is_written = team.agree_on(named, std::move(lines));
    gather_generators(team, manifest.variables);

    for (std::size_t i = 0; i < named.size(); ++i) {
      const auto& [name, given] = named[i];
      const Tensor tensor = relayout(given, given.layout().resolved());
      if (!is_written[i]) continue;
      const TensorSpec& spec = *tensor.impl().spec;
      manifest.add({name, spec.shape, spec.dtype,
                    spec.layout.has_mesh() ? fmt::format("{} on {}", spec.layout, tensor.mesh())
                                           : to_string(spec.layout),
                    io::Grid::divide(spec, team.ranks(), 0, i)});
      tensors.push_back(tensor);
    }
  }

  // This rank's pieces, as they are to lie in its file.
  Array copy_pieces() const {
    Array bytes({manifest.file_bytes[rank()]}, u8, Device::cpu);
    std::int64_t end = 0;
    const auto pad_to = [&](std::int64_t offset) {
      if (!this_process.dry_run) std::fill(bytes.data() + end, bytes.data() + offset, std::byte{0});
    };
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const io::TensorRecord& saved = manifest.tensors[i];
      const TensorImpl& tensor = tensors[i].impl();
      for (std::size_t index = 0; index < saved.offsets.size(); ++index) {
        if (saved.grid.writers[index] != rank()) continue;
        const Box piece = saved.grid.piece(index);
        const Array from =
            tensor.local.crop(io::relative_to(piece, tensor.spec->box(rank()).start));
        const Array to = bytes.reinterpret(saved.dtype, piece.shape, saved.offsets[index]);
        from.device() == Device::cpu ? copy(to, from) : download(to.data(), from);
        pad_to(saved.offsets[index]);
        end = saved.offsets[index] + to.nbytes();
      }
    }
    pad_to(bytes.nbytes());
    check_before_read();
    return bytes;
  }

  io::Manifest manifest;
  std::vector<Tensor> tensors;
};

}  // namespace

State::State() { add("random.mesh", &mesh_generator()).add("random.plain", &plain_generator()); }

State State::empty() {
  State state;
  state.items_.clear();
  return state;
}

State& State::add(std::string name, Item item) {
  require(is_utf8(name), "State: the name '{}' is not UTF-8", name);
  require(std::none_of(items_.begin(), items_.end(),
                       [&](const auto& other) { return other.first == name; }),
          "State: the name '{}' is taken", name);
  const auto is_there = []<class Given>(const Given& given) {
    if constexpr (std::is_pointer_v<Given>) {
      return given != nullptr;
    } else {
      return given.defined();
    }
  };
  require(std::visit(is_there, item), "State: '{}' is an undefined tensor or a null pointer", name);
  items_.emplace_back(std::move(name), std::move(item));
  return *this;
}

State& State::add(std::string_view prefix, const NamedTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    add(prefix.empty() ? name : fmt::format("{}.{}", prefix, name), Item(tensor));
  }
  return *this;
}

class Checkpoints::Writer {
 public:
  Writer(const std::string& folder, int keep) : path_(io::absolute_path(folder)) {
    require(keep >= 1, "'keep' must be at least 1, got {}", keep);
    team_.check_same({fmt::format("the folder '{}'", folder)});
    team_.together([&] {
      if (team_.leads() && !this_process.dry_run) folder_.emplace(path_, keep);
    });
  }

  // Opens the newest checkpoint, if there is one, and gives it to `use`. If either fails, the error
  // names the one before.
  std::optional<Checkpoint> open_newest(const std::function<void(const Checkpoint&)>& use) const {
    const std::string newest = path_from_last(0);
    if (newest.empty()) return std::nullopt;
    const std::string before = path_from_last(1);
    try {
      std::optional<Checkpoint> checkpoint;
      team_.together([&] { checkpoint.emplace(newest); });
      use(*checkpoint);
      return checkpoint;
    } catch (const Error& error) {
      if (before.empty()) throw;
      fail("{}. To go back to '{}', move '{}' away", error.what(), before, newest);
    }
  }

  void save(std::int64_t step, const State& state) {
    require(step >= 0, "a step cannot be negative, got {}", step);
    Shares shares(team_, step, state);
    Array pieces;
    team_.together([&] { pieces = shares.copy_pieces(); });
    if (this_process.dry_run) return;
    shares.manifest.id =
        std::stoull(team_.from_leader([&] { return std::to_string(begin(step)); }));
    const std::string draft = io::CheckpointFolder::draft_path(path_, shares.manifest.id);
    running_ = std::make_unique<io::BackgroundSave>(
        draft, std::move(shares.manifest), std::move(pieces), folder_ ? &*folder_ : nullptr);
  }

  void wait() {
    const std::unique_ptr<io::BackgroundSave> save = std::move(running_);
    if (!save) return;
    at_place(fmt::format("step {} was not saved", save->step()), [&] { save->finish(team_); });
  }

  // For the destructor.
  const int exceptions = std::uncaught_exceptions();
  CallSite last_save;

 private:
  std::vector<io::ListedCheckpoint> list() const {
    if (this_process.dry_run && !io::is_folder(path_)) return {};
    return io::list_checkpoints(path_);
  }

  // The path of the newest checkpoint, or of one so many before it; empty if there is none.
  std::string path_from_last(std::size_t skipped) const {
    return team_.from_leader([&] {
      const std::vector<io::ListedCheckpoint> listed = list();
      return skipped < listed.size() ? listed.rbegin()[skipped].path : "";
    });
  }

  // Makes the folder of a new save, and returns its id.
  std::uint64_t begin(std::int64_t step) const {
    if (const std::vector<io::ListedCheckpoint> listed = list(); !listed.empty()) {
      require(step >= listed.back().step,
              "step {} comes before '{}': resume from that, move it away, or use another folder",
              step, listed.back().path);
    }
    const std::uint64_t id = io::unique_number();
    io::make_folder(io::CheckpointFolder::draft_path(path_, id));
    return id;
  }

  const Team team_ = Team::job();
  const std::string path_;
  std::optional<io::CheckpointFolder> folder_;
  std::unique_ptr<io::BackgroundSave> running_;
};

Checkpoints::Checkpoints(const std::string& folder, const CheckpointsOptions& options,
                         CallSite site)
    : writer_(on_behalf_of({"opening a folder of checkpoints", site},
                           [&] { return std::make_unique<Writer>(folder, options.keep); })) {}

Checkpoints::~Checkpoints() noexcept(false) {
  if (std::uncaught_exceptions() == writer_->exceptions) wait(writer_->last_save);
}

std::optional<Checkpoint> Checkpoints::latest(CallSite site) {
  wait(site);
  return on_behalf_of({"opening a checkpoint", site},
                      [&] { return writer_->open_newest([](const Checkpoint&) {}); });
}

std::optional<std::int64_t> Checkpoints::resume(const State& state, const RestoreOptions& options,
                                                CallSite site) {
  wait(site);
  return on_behalf_of({"resuming", site}, [&]() -> std::optional<std::int64_t> {
    const std::optional<Checkpoint> loaded =
        writer_->open_newest([&](const Checkpoint& newest) { newest.load(state, options); });
    if (!loaded) return std::nullopt;
    return loaded->step();
  });
}

void Checkpoints::save(std::int64_t step, const State& state, CallSite site) {
  wait(site);
  writer_->last_save = site;
  on_behalf_of({"saving a checkpoint", site}, [&] { writer_->save(step, state); });
}

void Checkpoints::wait(CallSite site) {
  on_behalf_of({"saving a checkpoint", site}, [&] { writer_->wait(); });
}

}  // namespace tessera
