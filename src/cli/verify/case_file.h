#pragma once

#include <tessera/io/safetensors.h>

#include <optional>

#include "src/cli/invocation.h"
#include "src/io/file.h"
#include "src/verify/case.h"

namespace tessera::cli {

// A file of cases, and the tensors beside it. Reading it refuses a line that is not a case.
class CaseFile {
 public:
  explicit CaseFile(std::string path);

  const std::string& path() const { return path_; }
  const std::vector<JsonLine>& lines() const { return lines_; }
  // The case on one of those lines.
  verify::Case read(const Json& json);

 private:
  // A stored, an inline or a random tensor.
  verify::Values tensor(const Json& description, Generator& generator);
  void read_gradients(verify::Case& test, const Json& json, Generator& generator);

  std::string path_;
  std::vector<JsonLine> lines_;
  std::optional<Safetensors> stored_;
};

}  // namespace tessera::cli
