#include <fnmatch.h>
#include <tessera/gradients.h>
#include <tessera/nn/parameters.h>

#include "src/layout/spelling.h"

namespace tessera::nn {

bool matches(std::string_view pattern, std::string_view name) {
  const std::string whole(pattern), text(name);
  return fnmatch(whole.c_str(), text.c_str(), 0) == 0 ||
         fnmatch((whole + ".*").c_str(), text.c_str(), 0) == 0;
}

Tensor Parameters::add(std::string name, const Tensor& value) {
  require(!positions_.contains(name), "there is a parameter named '{}' already", name);
  name_parameter(value.requires_grad_(), name);
  append(std::move(name), value);
  return value;
}

void Parameters::append(std::string name, const Tensor& value) {
  positions_.emplace(name, names_.size());
  tensors_.push_back(value);
  names_.push_back(std::move(name));
}

const Tensor& Parameters::at(std::string_view name) const {
  const auto found = positions_.find(name);
  if (found == positions_.end()) {
    fail("there is no parameter '{}'; {}", name, suggest(name, names_));
  }
  return tensors_[found->second];
}

NamedTensors Parameters::named() const {
  NamedTensors list;
  for (std::size_t i = 0; i < names_.size(); ++i) list.emplace_back(names_[i], tensors_[i]);
  return list;
}

std::int64_t Parameters::numel() const {
  std::int64_t total = 0;
  for (const Tensor& tensor : tensors_) total += tensor.numel();
  return total;
}

Parameters Parameters::where(
    const std::function<bool(const std::string&, const Tensor&)>& is_wanted) const {
  Parameters chosen;
  for (std::size_t i = 0; i < names_.size(); ++i) {
    if (is_wanted(names_[i], tensors_[i])) chosen.append(names_[i], tensors_[i]);
  }
  return chosen;
}

Parameters Parameters::matching(std::string_view pattern) const {
  Parameters chosen =
      where([&](const std::string& name, const Tensor&) { return matches(pattern, name); });
  if (chosen.names_.empty()) {
    fail("the pattern '{}' matches no parameter; {}", pattern, suggest(pattern, names_));
  }
  return chosen;
}

Parameters Parameters::except(std::string_view pattern) const {
  const Parameters left_out = matching(pattern);
  return where(
      [&](const std::string& name, const Tensor&) { return !left_out.positions_.contains(name); });
}

}  // namespace tessera::nn
