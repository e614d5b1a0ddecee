#pragma once

#include <tessera/io/stored.h>
#include <tessera/named.h>
#include <tessera/tensor.h>

#include <map>
#include <memory>
#include <string_view>
#include <vector>

/// Files in the safetensors format. Each rank reads and writes only its own slices.
///
/// A call that takes tensors is made by all members of their mesh, or by the whole job if the
/// meshes have different members, and fails on all of them or on none. With plain tensors alone it
/// concerns only the rank that makes it.
namespace tessera {

/// The part `[start, start + length)` of one dimension.
struct Range {
  int dim = 0;
  std::int64_t start = 0;
  std::int64_t length = 0;
};

/// `into` is to become the entry `name`, cut to `range` and then transposed.
struct SafetensorsRead {
  std::string name;
  /// In any layout, on any device. Values are converted, but a float never to an integer.
  Tensor into;
  /// In the entry's own dimensions. By default all of it.
  std::optional<Range> range = {};
  /// Whether the last two dimensions swap.
  bool transposed = false;
};

/// One file, or the files of an index. A cheap, immutable handle.
class Safetensors {
 public:
  /// `path` is a file, an index such as `model.safetensors.index.json`, or a folder with one of
  /// them. Checks every header against its file's size. It reads no tensor and sends nothing.
  explicit Safetensors(const std::string& path);

  /// In the order of their names.
  const std::vector<StoredTensor>& entries() const;
  /// Null if there is no such entry.
  const StoredTensor* find(std::string_view name) const;
  /// Throws, naming the nearest, if there is no such entry.
  const StoredTensor& at(std::string_view name) const;
  /// The headers' `__metadata__`.
  const std::map<std::string, std::string>& metadata() const;

  /// Checks all of `reads`, and only then overwrites their tensors, parameters too.
  void read(const std::vector<SafetensorsRead>& reads, CallSite site = CallSite::here()) const;
  /// The same for whole entries. The file may hold others too.
  void read_named(const NamedTensors& tensors, CallSite site = CallSite::here()) const;
  /// A new tensor, plain unless `layout` has a mesh.
  Tensor load(std::string_view name, const Layout& layout = {}, const LoadOptions& options = {},
              CallSite site = CallSite::here()) const;

 private:
  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

/// The entry `name` is to hold `parts`, each transposed and then all side by side along `dim`.
struct SafetensorsWrite {
  std::string name;
  std::vector<Tensor> parts;
  /// In the entry's own dimensions.
  int dim = 0;
  /// Whether the last two dimensions of each part swap.
  bool transposed = false;
  /// By default that of the first part.
  std::optional<DType> dtype = {};
};

struct SafetensorsOptions {
  /// It also gets `"format": "pt"`, unless it has a format.
  std::map<std::string, std::string> metadata = {};
};

/// Writes one file, in a folder that exists and that the ranks share. Replicas divide the work.
/// The file appears whole or not at all, and replaces one of that name only then.
void write_safetensors(const std::string& path, const std::vector<SafetensorsWrite>& entries,
                       const SafetensorsOptions& options = {}, CallSite site = CallSite::here());

/// The same, with an entry for each tensor.
void save_safetensors(const std::string& path, const NamedTensors& tensors,
                      const SafetensorsOptions& options = {}, CallSite site = CallSite::here());

}  // namespace tessera
