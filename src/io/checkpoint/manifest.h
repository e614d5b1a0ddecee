#pragma once

#include <tessera/io/stored.h>
#include <tessera/random.h>

#include <variant>

#include "src/io/grid.h"

// What a checkpoint says of itself. docs/checkpoints.md describes the format.
namespace tessera::io {

inline constexpr int kCheckpointFormat = 1;
inline constexpr const char* kManifestName = "manifest";

struct TensorRecord {
  std::string name;
  Shape shape;
  DType dtype = f32;
  // How it lay when it was saved, for people to read.
  std::string layout;
  Grid grid;
  // Of each piece, in its writer's file.
  std::vector<std::int64_t> offsets = {};
};

struct VariableRecord {
  std::string name;
  // There is one generator, or one for each rank.
  std::variant<std::int64_t, double, std::string, std::vector<Generator>> value;
};

// `integer`, `real`, `text` or `generator`, for the index of a value's type.
const char* kind_of_value(std::size_t index);

struct Manifest {
  Manifest(std::int64_t step, int ranks) : step(step), file_bytes(ranks) {}

  // Puts each of its pieces after those that are in its writer's file.
  void add(TensorRecord tensor);

  std::int64_t step;
  // Tells one save's files from another's.
  std::uint64_t id = 0;
  std::vector<TensorRecord> tensors;
  std::vector<VariableRecord> variables;
  // For each rank, without the checksums.
  std::vector<std::int64_t> file_bytes;
};

// The whole file.
std::string to_string(const Manifest& manifest);
// A manifest's file for any JSON: a line with the format and the checksum, then `json`.
std::string sealed(std::string_view json);
Manifest parse_manifest(std::string_view text);

// Of the checkpoint in `folder`.
Manifest read_manifest(const std::string& folder);
// Whether `folder` has a file that starts as a manifest of this format does.
bool has_manifest(const std::string& folder);

}  // namespace tessera::io
