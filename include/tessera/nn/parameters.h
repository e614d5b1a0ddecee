#pragma once

#include <tessera/named.h>

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::nn {

/// Whether `pattern` matches `name` or a module that holds it. Patterns are the shell's, in which
/// `*` takes dots too: `h.*.attn.[qkv]` matches `h.0.attn.q.weight`.
bool matches(std::string_view pattern, std::string_view name);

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
  /// Both, for a file or a checkpoint.
  NamedTensors named() const;
  /// The number of elements in them all, over all ranks.
  std::int64_t numel() const;

  /// Those that `pattern` matches, and those that it does not. Both throw if it matches none.
  Parameters matching(std::string_view pattern) const;
  Parameters except(std::string_view pattern) const;
  /// Those that `is_wanted` picks.
  Parameters where(
      const std::function<bool(const std::string& name, const Tensor& value)>& is_wanted) const;

 private:
  void append(std::string name, const Tensor& value);

  std::vector<std::string> names_;
  std::vector<Tensor> tensors_;
  std::map<std::string, std::size_t, std::less<>> positions_;
};

}  // namespace tessera::nn
