#pragma once

#include <tessera/extend/schema.h>

namespace tessera::cli {

// One declaration of a manifest.
struct ManifestEntry {
  Schema schema;
  int line;
};

// A schema on each line, or on several that end in `(` or `,`. `#` starts a comment. Throws, naming
// the file and the line, for all that `define_op` would refuse, and leaves the ops defined.
std::vector<ManifestEntry> read_manifest(const std::string& path);

}  // namespace tessera::cli
