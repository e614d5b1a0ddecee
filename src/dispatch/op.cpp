#include "src/dispatch/op.h"

#include <map>

namespace tessera {
namespace {

std::map<std::string, Op, std::less<>>& registry() {
  static auto& ops = *new std::map<std::string, Op, std::less<>>;
  return ops;
}

}  // namespace

Call::Call(const Op& op) : op(op), args(op.declaration().schema) {}

void Call::add(const Tensor& tensor) {
  if (!tensor.defined()) return args.add_null();
  args.add_tensors(1);
  operands.push_back(tensor);
}

void Call::add(const TensorArg& tensor) {
  if (site.file == nullptr) site = tensor.site;
  add(tensor.tensor);
}

void Call::add(Operand operand) {
  if (site.file == nullptr) site = operand.site;
  if (!operand.tensor.defined()) return add(operand.number);
  args.add_tensors(1);
  operands.push_back(std::move(operand.tensor));
}

void Call::add(const TensorListArg& tensors) {
  if (site.file == nullptr) site = tensors.site;
  add(tensors.tensors);
}

void Call::add(std::span<const Tensor> tensors) {
  args.add_tensors(static_cast<int>(tensors.size()));
  operands.append(tensors.begin(), tensors.end());
}

Tensor Call::tensor(std::string_view name) const {
  const int operand = args.operand(name);
  return operand < 0 ? Tensor() : operands[operand];
}

std::vector<Tensor> Call::tensors(std::string_view name) const {
  const auto [first, count] = args.operands(name);
  return {operands.begin() + first, operands.begin() + first + count};
}

const Declaration& Op::declaration() const {
  if (declaration_.load(std::memory_order_relaxed) == nullptr)
    declaration_ = &find_declaration(name_);
  return *declaration_.load(std::memory_order_relaxed);
}

const Op& implement(std::string_view name, Implementation implementation) {
  const auto [entry, is_new] =
      registry().try_emplace(std::string(name), name, std::move(implementation));
  require(is_new, "op '{}' is implemented twice", name);
  return entry->second;
}

const Op& find_op(std::string_view name) {
  const auto found = registry().find(name);
  if (found == registry().end())
    fail("op '{}' has no implementation", find_declaration(name).schema.name);
  return found->second;
}

}  // namespace tessera
