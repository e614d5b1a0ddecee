#include "src/compile/trace.h"

#include <numeric>

#include "src/layout/hash.h"

namespace tessera::compiler {
namespace {

std::vector<char> find_held(const Trace& trace) {
  std::vector<char> is_held(trace.tensors.size());
  for (auto call = trace.calls.rbegin(); call != trace.calls.rend(); ++call) {
    for (int id = call->first_result; id < call->first_result + call->result_count; ++id) {
      if (!trace.tensors[id].is_only_handle()) is_held[id] = 1;
      if (is_held[id] && call->op->implementation.view != nullptr) is_held[call->operands[0]] = 1;
    }
  }
  return is_held;
}

std::uint64_t target_of(const Trace& trace, const Recorded& move) {
  return trace.tensors[move.first_result].impl().spec->hash;
}

bool is_on_mesh(const Tensor& tensor) { return tensor.impl().spec->layout.has_mesh(); }

int count_held_with_history(const Trace& trace, const std::vector<char>& is_held, bool on_mesh) {
  int count = 0;
  for (std::size_t id = 0; id < is_held.size(); ++id) {
    const Tensor& tensor = trace.tensors[id];
    if (is_held[id] && tensor.impl().promise.requires_grad && is_on_mesh(tensor) == on_mesh)
      ++count;
  }
  return count;
}

// A held tensor keeps memory and a history of its own. So does one whose saved values two backward
// passes might need, one after the other. Ranks may hold different numbers of plain tensors, so
// those have no say in a trace that has a mesh, and share no history there.
std::vector<int> find_originals(const Trace& trace, const std::vector<char>& is_held) {
  std::vector<int> original(trace.tensors.size());
  std::iota(original.begin(), original.end(), 0);
  const bool has_mesh = std::any_of(trace.tensors.begin(), trace.tensors.end(), is_on_mesh);
  const bool has_one_history = count_held_with_history(trace, is_held, has_mesh) <= 1;

  struct Entry {
    std::uint64_t hash = 0;
    const Recorded* call = nullptr;
  };
  std::vector<Entry> table(std::bit_ceil(2 * trace.calls.size() + 1));
  for (const Recorded& call : trace.calls) {
    bool may_share = true;
    for (int id = call.first_result; id < call.first_result + call.result_count; ++id) {
      const Tensor& result = trace.tensors[id];
      const bool may_share_history = has_one_history && is_on_mesh(result) == has_mesh;
      may_share &= !is_held[id] && (may_share_history || !result.impl().promise.requires_grad);
    }
    if (!may_share) continue;
    std::uint64_t hash = call.args.hash_numbers(
        mix(call.is_move() ? target_of(trace, call) : call.plan->hash, call.is_grad_enabled));
    for (const int operand : call.operands) hash = mix(hash, original[operand]);
    std::size_t slot = hash & (table.size() - 1);
    while (table[slot].call != nullptr && table[slot].hash != hash)
      slot = (slot + 1) & (table.size() - 1);
    if (table[slot].call == nullptr) table[slot] = {hash, &call};
    std::iota(&original[call.first_result], &original[call.first_result] + call.result_count,
              table[slot].call->first_result);
  }
  return original;
}

}  // namespace

Survey::Survey(const Trace& trace)
    : is_held(find_held(trace)), original(find_originals(trace, is_held)) {
  key.reserve(5 * trace.tensors.size());
  key.push_back(trace.calls.size());
  for (const Recorded& call : trace.calls) {
    key.push_back(call.is_move() ? target_of(trace, call)
                                 : reinterpret_cast<std::uintptr_t>(call.plan.get()));
    key.insert(key.end(), call.operands.begin(), call.operands.end());
    key.push_back(call.first_result);
  }
  for (std::size_t id = 0; id < trace.tensors.size(); ++id) {
    const TensorImpl& tensor = trace.tensors[id].impl();
    const bool requires_grad = tensor.promise.requires_grad || tensor.edge.node;
    key.push_back(std::uint64_t(original[id]) << 3 | (is_held[id] ? 4 : 0) |
                  (requires_grad ? 2 : 0) | (tensor.view ? 1 : 0));
    if (tensor.promise.by == nullptr) key.push_back(mix_all(tensor.spec->hash, tensor.strides));
  }
}

}  // namespace tessera::compiler
