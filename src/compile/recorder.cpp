#include "src/compile/recorder.h"

#include <tessera/autograd.h>
#include <tessera/modes.h>

#include "src/compile/decomposition.h"
#include "src/compile/replay.h"
#include "src/dispatch/history.h"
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

// A `redistribute` that may travel with the graph's other moves.
bool is_move_within_mesh(const Call& call) {
  if (call.op.name() != "redistribute") return false;
  const Layout& from = call.operands[0].layout();
  const Layout& to = call.operands[1].layout();
  return from.has_mesh() && to.has_mesh() && from.mesh() == to.mesh() && !to.pending();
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

Recorder* Recorder::on_stack() {
  const std::size_t depth = recorder_depth();
  if (depth == this_thread_modes.depth) return nullptr;
  return dynamic_cast<Recorder*>(this_thread_modes.modes[depth].mode);
}

void Recorder::record_inner(const std::function<void()>& body, bool is_strict) {
  if (!is_strict || is_in_strict_) return body();
  has_met_strict_ = true;
  const Replaced strictly(is_in_strict_, true);
  body();
}

void Recorder::object(std::string objection) {
  if (report_.inner_objection.empty()) report_.inner_objection = std::move(objection);
}

std::string_view Recorder::obstacle_to(const Call& call) const {
  if (this_thread_modes.depth != below_.depth ||
      !has_same_listeners(*this_thread_modes.listeners, *below_.listeners))
    return "runs under a mode that began or ended inside the function";
  if (call.op.name().find("::") != std::string_view::npos)
    return "is a custom op, which may have effects of its own";
  if (call.op.implementation.composite != nullptr && !is_transparent(call.op) &&
      !is_move_within_mesh(call))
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
    if (is_in_strict_) object(objection_to(report_.parts.back().interruption));
    return dispatch(call);
  }
  if (call.op.implementation.composite == nullptr) return record(call);
  call.args.check();
  if (is_move_within_mesh(call)) return {record_move(call)};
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
std::shared_ptr<const Plan> Recorder::plan_for(const Call& call) {
  Inputs inputs;
  bool has_pending = false;
  for (const Tensor& operand : call.operands) {
    inputs.push_back(operand.impl().promise.by == this ? &operand.impl() : &current(operand));
    has_pending |= inputs.back()->spec->layout.pending().has_value();
  }
  if (!has_pending || call.op.implementation.view != nullptr) return find_plan(call, inputs);

  std::shared_ptr<const Plan> plan;
  const auto plan_with_copies = [&] {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i]->spec->layout.pending()) continue;
      if (const Tensor copy = resolutions_.copy_of(call.operands[i]); copy.defined())
        inputs[i] = &copy.impl();
    }
    plan = find_plan(call, inputs);
  };
  const auto resolves = [&](std::size_t i) {
    return plan->routes[i] && inputs[i]->spec->layout.pending() &&
           !plan->chosen.inputs[i]->layout.pending();
  };
  plan_with_copies();
  bool has_changed = false;
  for (std::size_t i = 0; i < inputs.size(); ++i)
    has_changed |= resolves(i) && resolutions_.resolve_base(call.operands[i]);
  if (has_changed) plan_with_copies();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (resolves(i)) resolutions_.add(call.operands[i], plan->chosen.inputs[i]);
  }
  return plan;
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
  std::shared_ptr<const Plan> plan = plan_for(call);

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
                          current_caller(), is_grad_enabled(), is_in_strict_});
  return results;
}

Tensor Recorder::record_move(const Call& call) {
  const Tensor& input = call.operands[0];
  const TensorImpl& given = input.impl().promise.by == this ? input.impl() : current(input);
  const bool has_history = (given.promise.requires_grad || given.edge.node) && is_grad_enabled();
  Tensor result = like(with_layout(*given.spec, call.operands[1].layout()));
  const int operand = number_of(input, false);
  const int number = static_cast<int>(trace_.tensors.size());
  result.impl().promise = {this, number, has_history};
  trace_.tensors.push_back(result);
  trace_.calls.push_back({&call.op,
                          call.args,
                          nullptr,
                          {operand},
                          number,
                          1,
                          current_caller(),
                          is_grad_enabled(),
                          is_in_strict_});
  return result;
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
    if (is_in_strict_ && trace_.calls.back().is_strict && !cause.empty())
      object(objection_to(interruption));
    if (has_met_strict_)
      object(objection_to(*schedule, [&](int call) { return trace_.calls[call].is_strict; }));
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
  resolutions_.clear();
}

}  // namespace tessera::compiler
