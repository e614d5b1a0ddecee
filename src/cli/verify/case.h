#pragma once

#include <memory>

#include "src/cli/invocation.h"
#include "src/cli/verify/values.h"
#include "src/io/safetensors.h"

namespace tessera::cli {

// A file of cases, and the tensors beside it. Reading it refuses a line that is not a case.
class CaseFile {
 public:
  explicit CaseFile(std::string path);

  const std::string& path() const { return path_; }
  const std::vector<JsonLine>& lines() const { return lines_; }
  // A stored, an inline or a random tensor.
  Values tensor(const Json& description, Generator& generator);

 private:
  std::string path_;
  std::vector<JsonLine> lines_;
  std::unique_ptr<SafetensorsFile> stored_;
};

// Positions that have no value are null.
using SomeValues = std::vector<std::optional<Values>>;

// What a call gives.
struct Answer {
  std::vector<Values> outputs;
  SomeValues gradients;  // For each operand.
};

// One call, with what is known of its answer.
struct Case {
  Case(CaseFile& file, const Json& json);

  Invocation call;
  std::vector<Values> inputs;
  bool must_be_refused = false;
  std::string check;  // `svd`, `qr` or empty.
  Tolerance tolerance;
  // Parts that the case leaves out are empty.
  Answer expected;
  // The operands that get a gradient, and for each output the gradient that it is given.
  std::vector<int> differentiated;
  SomeValues seeds;

 private:
  void read_gradients(CaseFile& file, const Json& json, Generator& generator);
};

}  // namespace tessera::cli
