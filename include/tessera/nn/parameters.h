#pragma once

#include <tessera/tensor.h>

#include <string>
#include <string_view>
#include <vector>

namespace tessera::nn {

/// A model's parameters, each under a name such as `h.0.mlp.c_fc.weight`, in the order they came.
class Parameters {
 public:
  /// Makes `value` a parameter and returns it. Throws if the name is taken.
  Tensor add(std::string name, const Tensor& value);

  /// The parameter of this name. Throws, naming the nearest, if there is none.
  const Tensor& at(std::string_view name) const;
  /// Every name.
  const std::vector<std::string>& names() const { return names_; }
  /// Every parameter, in the order of `names()`.
  const std::vector<Tensor>& tensors() const { return tensors_; }
  /// The number of elements in them all, over all ranks.
  std::int64_t numel() const;

 private:
  std::vector<std::string> names_;
  std::vector<Tensor> tensors_;
};

}  // namespace tessera::nn
