#include "src/compile/recorder.h"

#include <tessera/autograd.h>
#include <tessera/modes.h>

#include "src/compile/decomposition.h"
#include "src/compile/replay.h"
#include "src/dispatch/movement.h"
#include "src/dispatch/views.h"
#include "src/layout/late_caller.h"

namespace tessera::compiler {
namespace {

constexpr std::size_t kUsualCalls = 16;

class Abandoned final : public Recording {
 public:
  void run(std::string_view /*cause*/) override {
    fail("this tensor has no values, because the compiled function that made it failed");
  }
};

Abandoned abandoned;

// Gives this thread another stack of modes while it lives.
class StackSwap {
 public:
  explicit StackSwap(const ModeStack& stack) : before_(std::exchange(this_thread_modes, stack)) {}
  ~StackSwap() { this_thread_modes = before_; }
  StackSwap(const StackSwap&) = delete;
  StackSwap& operator=(const StackSwap&) = delete;

 private:
  ModeStack before_;
};

// The number of modes below this thread's recorder, or of all if there is none.
std::size_t recorder_depth() {
  std::size_t depth = 0;
  while (depth < this_thread_modes.depth &&
         this_thread_modes.modes[depth].place != Infrastructure::recorder)
    ++depth;
  return depth;
}

// Whether an op that ran later, under `then`, would be heard by the modes that listen `now`.
// Autocast only changes calls, and listens to nothing.
bool has_same_listeners(const std::vector<Mode*>& now, const std::vector<Mode*>& then) {
  const auto listening = [](std::vector<Mode*> modes) {
    std::erase_if(modes, [](Mode* mode) { return typeid(*mode) == typeid(Autocast); });
    return modes;
  };
  return &now == &then || listening(now) == listening(then);
}

// Composites that only call other ops, which can be recorded in their place.
bool is_transparent(const Op& op) {
  return op.name() == "stack" || op.name() == "contiguous" || op.name() == "batch_norm";
}

bool looks_like(const Tensor& a, const Tensor& b) {
  return same_spec(spec_of(a), spec_of(b)) && a.impl().strides == b.impl().strides &&
         a.impl().is_rank_local == b.impl().is_rank_local;
}

// The strides that dispatch will give a result.
Dims strides_of_result(const Call& call, const Plan& plan, int index) {
  const Shape& shape = plan.chosen.outputs[index]->shape;
  if (call.op.implementation.view != nullptr) {
    const std::optional<Array> view = view_on_one_rank(call, call.operands[0].impl(), shape, index);
    return view && !view->is_contiguous() ? view->strides() : Dims();
  }
  const int model = plan.ordered_like[index];
  return model < 0 ? Dims() : dense_strides(call.operands[model].impl().strides, shape);
}

}  // namespace

Recorder::Recorder(Report& report)
    : report_(report),
      mode_scope_(*this, Infrastructure::recorder),
      recording_scope_(this),
      below_{this_thread_modes.modes, recorder_depth(), this_thread_modes.listeners} {
  trace_.calls.reserve(kUsualCalls);
  trace_.tensors.reserve(2 * kUsualCalls);
}

Recorder::~Recorder() { break_promises(); }

bool Recorder::is_on_stack() { return recorder_depth() < this_thread_modes.depth; }

std::string_view Recorder::obstacle_to(const Call& call) const {
  if (this_thread_modes.depth != below_.depth ||
      !has_same_listeners(*this_thread_modes.listeners, *below_.listeners))
    return "runs under a mode that began or ended inside the function";
  if (call.op.name().find("::") != std::string_view::npos)
    return "is a custom op, which may have effects of its own";
  if (call.op.implementation.composite != nullptr && !is_transparent(call.op))
    return "is not planned as one op";
  bool is_rank_local = false;
  bool has_mesh = false;
  for (const Tensor& operand : call.operands) {
    if (operand.impl().wrapper) return "has a wrapper tensor";
    is_rank_local |= operand.impl().is_rank_local;
    has_mesh |= operand.impl().spec->layout.has_mesh();
  }
  return is_rank_local && has_mesh ? "mixes a rank's own tensor with a mesh's" : "";
}

Tensors Recorder::on_op(Call& call) {
  if (this_thread_recording != this) return dispatch(call);
  std::string_view obstacle = obstacle_to(call);
  if (obstacle.empty() && !call.out.empty()) {
    if (record_overwrite(call)) return {call.out[0]};
    obstacle = "writes to a tensor";
  }
  if (!obstacle.empty()) {
    run({});
    if (report_.parts.empty() || !report_.parts.back().interruption.empty())
      report_.parts.emplace_back();
    report_.parts.back().interruption = fmt::format("`{}` {}", current_caller().op, obstacle);
    return dispatch(call);
  }
  if (call.op.implementation.composite == nullptr) return record(call);
  call.args.check();
  const ModeDepth including_this(below_.depth + 1);
  Tensors results = call.op.implementation.composite(call);
  // The ops that this replaces have checked the arguments, and are left out as dead.
  if (const Tensor fusible = in_pointwise_ops(call);
      fusible.defined() && looks_like(fusible, results[0]))
    return {fusible};
  return results;
}

// Whether a tensor is a promise that shares its memory with no other.
bool Recorder::is_unaliased_promise(const Tensor& tensor) const {
  const TensorImpl::Promise& promise = tensor.impl().promise;
  if (promise.by != this) return false;
  for (auto call = trace_.calls.rbegin();; ++call) {
    const bool is_view = call->op->implementation.view != nullptr;
    if (call->first_result <= promise.value) return !is_view;
    if (is_view && call->operands[0] == promise.value) return false;
  }
}

// A pointwise write to such a promise touches no memory: the handle moves on to the new value.
bool Recorder::record_overwrite(Call& call) {
  if (call.out.size() != 1 || !is_formula(call.op) || !is_unaliased_promise(call.out[0]))
    return false;
  const Tensor& target = call.out[0];
  // Under `NoGrad` a write leaves the old history in place.
  if (target.layout().pending() || (target.requires_grad() && !is_grad_enabled())) return false;
  // The strides of a rank's own tensor could fit on one rank and not on another.
  if (target.impl().is_rank_local) return false;
  const Tensor result = record(call)[0];
  if (!looks_like(result, target)) return false;
  std::swap(target.impl().promise, result.impl().promise);
  trace_.tensors[target.impl().promise.value] = target;
  trace_.tensors[result.impl().promise.value] = result;
  return true;
}

// As in dispatch, an op reads the resolved copy of a pending tensor if there is one.
TensorImpl& Recorder::as_planned(const Tensor& operand) {
  if (const auto found = resolved_.find(&operand.impl()); found != resolved_.end())
    return found->second.impl();
  if (operand.impl().promise.by != nullptr || !operand.impl().local) return operand.impl();
  const Tensor copy = resolved_copy(operand);
  return copy.defined() ? copy.impl() : operand.impl();
}

int Recorder::number_of(const Tensor& operand, bool is_like) {
  const TensorImpl& impl = operand.impl();
  const int next = static_cast<int>(trace_.tensors.size());
  if (is_like) {
    trace_.tensors.emplace_back(like(impl.spec)).impl().strides = impl.strides;
    return next;
  }
  if (impl.promise.by != nullptr) return impl.promise.value;
  const auto [entry, is_new] = inputs_.try_emplace(&impl, next);
  if (is_new) trace_.tensors.push_back(operand);
  return entry->second;
}

Tensors Recorder::record(Call& call) {
  const Implementation& op = call.op.implementation;
  Inputs inputs;
  for (const Tensor& operand : call.operands) {
    TensorImpl& impl = operand.impl().promise.by == this ? operand.impl() : current(operand);
    inputs.push_back(op.view == nullptr && impl.spec->layout.pending() ? &as_planned(operand)
                                                                       : &impl);
  }
  std::shared_ptr<const Plan> plan = find_plan(call, inputs);

  ValueIds operands;
  bool has_history = false;
  bool is_rank_local = false;
  for (const Tensor& operand : call.operands) {
    const std::size_t i = operands.size();
    const TensorImpl& impl = operand.impl();
    operands.push_back(number_of(operand, plan->is_like[i]));
    if (plan->is_like[i]) continue;
    has_history |= impl.promise.requires_grad || impl.edge.node;
    is_rank_local |= impl.is_rank_local;
    if (plan->routes[i] && op.view == nullptr && inputs[i]->spec->layout.pending() &&
        !plan->chosen.inputs[i]->layout.pending())
      resolved_.emplace(&impl, like(plan->chosen.inputs[i]));
  }
  has_history = has_history && op.gradient && is_grad_enabled();

  const int first = static_cast<int>(trace_.tensors.size());
  const int count = static_cast<int>(plan->chosen.outputs.size()) - call.args.schema().saved_count;
  Tensors results;
  for (int i = 0; i < count; ++i) {
    TensorImpl& result = results.emplace_back(like(plan->chosen.outputs[i])).impl();
    result.strides = strides_of_result(call, *plan, i);
    result.is_rank_local = is_rank_local;
    result.promise = {this, first + i, has_history && is_floating(result.spec->dtype)};
  }
  trace_.tensors.insert(trace_.tensors.end(), results.begin(), results.end());
  trace_.calls.push_back({&call.op, call.args, std::move(plan), std::move(operands), first, count,
                          current_caller(), is_grad_enabled()});
  return results;
}

void Recorder::run(std::string_view cause) {
  if (trace_.calls.empty()) return;
  std::string interruption(cause);
  if (!cause.empty() && !current_caller().op.empty())
    interruption += fmt::format(" by {}", to_string(current_caller()));
  const RecordingScope at_once(nullptr);
  const StackSwap unrecorded(below_);
  const SuspendCaller suspended;
  try {
    const std::shared_ptr<const Schedule> schedule = find_schedule(trace_);
    report_.parts.push_back({schedule, std::move(interruption)});
    replay(*schedule, trace_);
  } catch (...) {
    break_promises();
    throw;
  }
  break_promises();
}

void Recorder::break_promises() {
  for (const Tensor& tensor : trace_.tensors) {
    if (tensor.defined() && tensor.impl().promise.by == this) tensor.impl().promise.by = &abandoned;
  }
  trace_.calls.clear();
  trace_.tensors.clear();
  inputs_.clear();
  resolved_.clear();
}

}  // namespace tessera::compiler
