#include <fmt/ranges.h>
#include <tessera/extend/op.h>

#include <map>

#include "strategies/catalog.h"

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

const Schema& Op::schema() const { return declaration().schema; }

std::vector<std::string> Op::forms() const {
  const Schema& declared = schema();
  std::vector<std::string> texts = {declared.text};
  if (declared.writes_results() || declared.returns[0].is_list) return texts;
  const std::size_t open = declared.text.find('(');
  const std::size_t close = declared.text.rfind(')', declared.text.rfind("->"));
  const std::string parameters = declared.text.substr(open + 1, close - open - 1);
  if (!declared.is_view()) {
    std::vector<std::string> given;
    std::vector<std::string> returned;
    for (const Return& result : declared.returns) {
      if (result.is_saved) continue;
      returned.push_back(fmt::format("Tensor({:c}!)", 'p' + given.size()));
      given.push_back(returned.back() + (result.name == "output" ? " out" : " out_" + result.name));
    }
    const std::string results = fmt::format("{}", fmt::join(returned, ", "));
    texts.push_back(fmt::format("{}({}, {}) -> {}", name_, parameters, fmt::join(given, ", "),
                                returned.size() == 1 ? results : '(' + results + ')'));
  }
  if (implementation.has_in_place_form) {
    texts.push_back(fmt::format("{}_(Tensor(a!){}) -> Tensor(a!)", name_,
                                parameters.substr(parameters.find(' '))));
  }
  return texts;
}

std::string to_string(const Call& call) {
  std::vector<std::string> texts;
  for (const Parameter& parameter : call.args.schema().parameters) {
    const std::string& name = parameter.name;
    if (!call.args.has(name) || parameter.type == ParameterType::body) continue;
    std::vector<std::string> items;
    if (call.args.operand(name) >= 0) {
      for (const Tensor& tensor : call.tensors(name)) items.push_back(to_string(*spec_of(tensor)));
    } else if (parameter.type == ParameterType::text) {
      items.push_back(fmt::format("\"{}\"", call.args.text(name)));
    } else if (parameter.type == ParameterType::dtype) {
      items.push_back(to_string(call.args.dtype(name)));
    } else {
      for (const Scalar number : call.args.numbers(name)) items.push_back(to_string(number));
    }
    texts.push_back(fmt::format("{}{}{}{}", parameter.takes_tensors() ? "" : name + '=',
                                parameter.is_list ? "[" : "", fmt::join(items, ","),
                                parameter.is_list ? "]" : ""));
  }
  return fmt::format("{}({})", call.op.name(), fmt::join(texts, ", "));
}

std::vector<const Op*> all_ops() {
  std::vector<const Op*> ops;
  for (const auto& [name, op] : registry()) {
    if (!op.declaration().sharding.empty()) ops.push_back(&op);
  }
  return ops;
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
