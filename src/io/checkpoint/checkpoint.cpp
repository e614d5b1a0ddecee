// Loading and checking one checkpoint.
#include <tessera/io/checkpoint.h>

#include <map>
#include <set>

#include "src/dispatch/caller.h"
#include "src/dispatch/recording.h"
#include "src/dispatch/tensor_impl.h"
#include "src/io/checkpoint/folder.h"
#include "src/io/checkpoint/rank_file.h"
#include "src/io/paths.h"
#include "src/io/transfers.h"
#include "src/layout/hash.h"
#include "src/layout/spelling.h"

namespace tessera {
namespace {

using io::TensorRecord;
using io::VariableRecord;

// Reads pieces from the ranks' files. They stay open, so that pruning does not take them away.
class PieceReader {
 public:
  PieceReader(const std::string& folder, const io::Manifest& manifest)
      : folder_(folder), manifest_(manifest) {}

  // Without an array it only checks.
  void read(const TensorRecord& tensor, const Box& box, const Array& into = {}) {
    at_place(fmt::format("tensor '{}'", tensor.name), [&] {
      tensor.grid.for_each_meeting(box, [&](std::size_t index, const Box& common) {
        const Box piece = tensor.grid.piece(index);
        const io::Slice slice{tensor.offsets[index],
                              piece.shape,
                              {tensor.dtype},
                              io::relative_to(common, piece.start)};
        const io::Source source = file(static_cast<int>(tensor.grid.writers[index])).source();
        if (into) {
          read_slice(source, slice, into.crop(io::relative_to(common, box.start)));
        } else {
          check_slice(source, slice);
        }
      });
    });
  }

  const io::RankFile& file(int writer) {
    constexpr std::size_t kMostOpen = 256;
    if (files_.size() == kMostOpen && !files_.contains(writer)) files_.clear();
    return files_.try_emplace(writer, folder_, manifest_, writer).first->second;
  }

 private:
  const std::string& folder_;
  const io::Manifest& manifest_;
  std::map<int, io::RankFile> files_;
};

std::string find_checkpoint(const std::string& path) {
  require(io::exists(path), "there is no checkpoint '{}'", path);
  require(io::is_folder(path), "'{}' is a file, and a checkpoint is a folder", path);
  if (const auto listed = io::list_checkpoints(path); !listed.empty()) return listed.back().path;
  require(io::is_file(io::join_path(path, io::kManifestName)) || io::is_checkpoint(path),
          "'{}' is not a checkpoint, and holds none", path);
  return path;
}

}  // namespace

struct Checkpoint::Contents {
  explicit Contents(const std::string& given)
      : path(find_checkpoint(given)), manifest(io::read_manifest(path)) {
    for (const TensorRecord& tensor : manifest.tensors) {
      stored.push_back({tensor.name, tensor.shape, tensor.dtype, to_string(tensor.dtype)});
      by_name[tensor.name] = &tensor;
    }
    for (const VariableRecord& variable : manifest.variables) by_name[variable.name] = &variable;
  }

  using Saved = std::variant<const TensorRecord*, const VariableRecord*>;

  // Throws unless it has that name, for a thing of that kind.
  const Saved& at(std::string_view name, std::string_view kind) const {
    const auto found = by_name.find(name);
    if (found == by_name.end()) {
      std::vector<std::string> names;
      for (const auto& named : by_name) names.emplace_back(named.first);
      fail("'{}' has no {} '{}'; {}", path, kind, name, suggest(name, names));
    }
    const auto* variable = std::get_if<const VariableRecord*>(&found->second);
    const char* saved = variable ? io::kind_of_value((*variable)->value.index()) : "tensor";
    require(saved == kind, "'{}' has the {} '{}', and no {} of that name", path, saved, name, kind);
    return found->second;
  }

  const TensorRecord& tensor(std::string_view name) const {
    return *std::get<const TensorRecord*>(at(name, "tensor"));
  }

  template <class Value>
  const Value& value(std::string_view name) const {
    const char* kind = io::kind_of_value(decltype(VariableRecord::value)(Value()).index());
    return std::get<Value>(std::get<const VariableRecord*>(at(name, kind))->value);
  }

  // Each pair checks an item against the checkpoint, and overwrites it.
  void check(const std::string& name, const Tensor& target) const {
    const TensorRecord& saved = tensor(name);
    require(saved.shape == target.shape() && saved.dtype == target.dtype(),
            "'{}' has tensor '{}' as {}{}, but the state has it as {}{}", path, name, saved.dtype,
            saved.shape, target.dtype(), target.shape());
    at_place(fmt::format("tensor '{}'", name), [&] { io::check_overwritable(target); });
  }
  void restore(const std::string& name, const Tensor& target, PieceReader& reader) const {
    io::overwrite(
        target, mix(manifest.id, hash_bytes(name)),
        [&](const Box& box, const Array& local) { reader.read(tensor(name), box, local); });
  }

  void check(const std::string& name, Generator* /*target*/) const {
    value<std::vector<Generator>>(name);
  }
  void restore(const std::string& name, Generator* target, PieceReader& /*reader*/) const {
    const auto& saved = value<std::vector<Generator>>(name);
    const std::size_t own = saved.size() == 1 ? 0 : rank();
    if (own < saved.size()) *target = saved[own];
  }

  template <class Value>
  void check(const std::string& name, Value* /*target*/) const {
    value<Value>(name);
  }
  template <class Value>
  void restore(const std::string& name, Value* target, PieceReader& /*reader*/) const {
    *target = value<Value>(name);
  }

  void check_all_used(const State& state) const {
    std::set<std::string_view> used;
    for (const auto& item : state.items()) used.insert(item.first);
    for (const auto& named : by_name) {
      require(used.contains(named.first),
              "'{}' has '{}', which the state does not name: add it, or load with 'allow_unused'",
              path, named.first);
    }
  }

  void load(const State& state, const RestoreOptions& options) const {
    const io::Team team = io::Team::job();
    // A compiled function may still owe the tensors collectives.
    run_recorded("a checkpoint was loaded");
    team.check_same({fmt::format("save {:016x} of step {}", manifest.id, manifest.step)});
    PieceReader reader(path, manifest);
    team.together([&] {
      for (const auto& item : state.items()) {
        std::visit([&](const auto& target) { check(item.first, target); }, item.second);
      }
      if (!options.allow_unused) check_all_used(state);
      for (const auto& [name, item] : state.items()) {
        const Tensor* target = std::get_if<Tensor>(&item);
        if (target == nullptr || this_process.dry_run) continue;
        const TensorSpec& spec = *target->impl().spec;
        if (spec.is_member(rank())) reader.read(tensor(name), spec.box(rank()));
      }
    });
    team.together([&] {
      for (const auto& item : state.items()) {
        std::visit([&](const auto& target) { restore(item.first, target, reader); }, item.second);
      }
    });
  }

  const std::string path;
  const io::Manifest manifest;
  std::vector<StoredTensor> stored;
  std::map<std::string_view, Saved> by_name;
};

Checkpoint::Checkpoint(const std::string& path) : contents_(std::make_shared<Contents>(path)) {}

const std::string& Checkpoint::path() const { return contents_->path; }
std::int64_t Checkpoint::step() const { return contents_->manifest.step; }
const std::vector<StoredTensor>& Checkpoint::tensors() const { return contents_->stored; }
bool Checkpoint::contains(std::string_view name) const { return contents_->by_name.contains(name); }

std::int64_t Checkpoint::integer(std::string_view name) const {
  return contents_->value<std::int64_t>(name);
}

double Checkpoint::real(std::string_view name) const { return contents_->value<double>(name); }

const std::string& Checkpoint::text(std::string_view name) const {
  return contents_->value<std::string>(name);
}

void Checkpoint::load(const State& state, const RestoreOptions& options, CallSite site) const {
  on_behalf_of({"loading a checkpoint", site}, [&] { contents_->load(state, options); });
}

void Checkpoint::verify() const {
  const io::Manifest& manifest = contents_->manifest;
  PieceReader reader(path(), manifest);
  for (int writer = 0; writer < std::ssize(manifest.file_bytes); ++writer) reader.file(writer);
  for (const TensorRecord& tensor : manifest.tensors) {
    reader.read(tensor, {Dims(tensor.shape.size()), tensor.shape});
  }
}

}  // namespace tessera
