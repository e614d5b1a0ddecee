#pragma once

#include <tessera/nn/parallel.h>

namespace tessera::nn {

// Where one parameter lies while it is stored, and while a layer computes with it.
struct Placing {
  Layout stored, used;
  bool keep_gathered = false;
};

// Applies parallel styles to a model as it is built, and remembers which of them matched.
class Placer {
 public:
  explicit Placer(Parallel parallel);

  Placing place(const std::string& name, const Shape& shape, const Dims& parts);
  std::optional<int> sequence_axis(const std::string& module);
  // Throws if a pattern has matched nothing. `names` are the parameters'.
  void check_patterns(const std::vector<std::string>& names) const;

  Layout replicated() const;
  std::optional<DType> compute_dtype() const { return parallel_.compute_dtype_; }

 private:
  Parallel parallel_;
  std::vector<bool> has_matched_;
};

}  // namespace tessera::nn
