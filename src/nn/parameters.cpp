#include <tessera/nn/parameters.h>

#include <algorithm>

#include "src/layout/spelling.h"

namespace tessera::nn {

Tensor Parameters::add(std::string name, const Tensor& value) {
  require(std::find(names_.begin(), names_.end(), name) == names_.end(),
          "there is a parameter named '{}' already", name);
  tensors_.push_back(value.requires_grad_());
  names_.push_back(std::move(name));
  return value;
}

const Tensor& Parameters::at(std::string_view name) const {
  const auto found = std::find(names_.begin(), names_.end(), name);
  if (found == names_.end()) fail("there is no parameter '{}'; {}", name, suggest(name, names_));
  return tensors_[found - names_.begin()];
}

std::int64_t Parameters::numel() const {
  std::int64_t total = 0;
  for (const Tensor& tensor : tensors_) total += tensor.numel();
  return total;
}

}  // namespace tessera::nn
