#include "src/dispatch/interception.h"

#include <tessera/extend/wrapper.h>

#include "src/dispatch/views.h"
#include "src/dispatch/writes.h"

namespace tessera {
namespace {

Tensors ask_handler(Call& call) {
  if (const std::size_t depth = this_thread_modes.depth; depth > 0) {
    const ModeDepth below(depth - 1);
    return this_thread_modes.modes[depth - 1].mode->on_op(call);
  }
  const auto is_wrapper = [](const Tensor& tensor) { return tensor.impl().wrapper != nullptr; };
  for (const Tensor& target : call.out) {
    if (is_wrapper(target)) refuse_write_to_copy(target.impl());
  }
  const Tensor* first = std::find_if(call.operands.begin(), call.operands.end(), is_wrapper);
  // The handler may replace the operand that holds it.
  const std::shared_ptr<Wrapper> wrapper =
      (first != call.operands.end() ? first
                                    : std::find_if(call.out.begin(), call.out.end(), is_wrapper))
          ->impl()
          .wrapper;
  return wrapper->on_op(call);
}

void check_count(const Schema& schema, const Tensors& results) {
  const std::size_t expected = schema.returns.size() - schema.saved_count;
  require(schema.returns[0].is_list || results.size() == expected,
          "a mode or a wrapper answered with {} results, but the schema has {}", results.size(),
          expected);
  for (const Tensor& result : results)
    require(result.defined(), "a mode or a wrapper answered with an undefined tensor");
}

bool is_view_of(const Tensor& result, const Tensor& base) {
  const ViewOrigin* origin = result.impl().view.get();
  if (origin != nullptr && !origin->parent.defined()) return true;  // It refuses writes.
  for (; origin != nullptr && origin->parent.defined(); origin = origin->base().impl().view.get()) {
    if (&origin->base().impl() == &base.impl()) return true;
  }
  return result.impl().local.storage() == base.impl().local.storage();
}

// A wrapper's view may be a copy of what it stands for, but then it must refuse writes.
void enforce_view(const Call& call, const Tensor& base, Tensor& result) {
  if (result.impl().promise.by != nullptr) return;
  const Wrapper* wrapper = wrapper_of(result);
  if (wrapper == nullptr && wrapper_of(base) == nullptr) {
    require(is_view_of(result, base),
            "its schema promises a view, but a mode answered with a tensor that does not share the "
            "argument's memory");
    return;
  }
  const std::vector<Tensor> inner = wrapper != nullptr ? wrapper->flatten() : std::vector{result};
  if (std::all_of(inner.begin(), inner.end(),
                  [&](const Tensor& each) { return shares_memory(each, base); }) &&
      copy_in_chain(base.impl()) == nullptr) {
    return;
  }
  const Edge edge = result.impl().edge;
  result = wrapper != nullptr ? wrap(result.impl().wrapper) : bare_alias(result.impl());
  result.impl().edge = edge;
  result.impl().view = std::make_shared<ViewOrigin>(ViewOrigin{.step = {&call.op, nullptr, 0},
                                                               .link = ViewOrigin::Link::snapshot,
                                                               .parent_spec = spec_of(base)});
}

// Unlike `shares_memory`, this makes no compiled function run what it has recorded.
bool lies_in(const Tensor& plain, const Tensor& operand) {
  if (!operand.defined()) return false;
  const TensorImpl& given = operand.impl();
  if (given.wrapper) {
    const std::vector<Tensor> inner = given.wrapper->flatten();
    return std::any_of(inner.begin(), inner.end(),
                       [&](const Tensor& each) { return lies_in(plain, each); });
  }
  const TensorImpl& made = plain.impl();
  return &made == &given || (made.local && made.local.storage() == given.local.storage());
}

// A write to a new result must not reach an argument. Returns whether it had to copy anything.
bool enforce_new(const Call& call, Tensor& result) {
  if (const Wrapper* wrapper = result.impl().wrapper.get()) {
    std::vector<Tensor> inner = wrapper->flatten();
    bool has_copied = false;
    for (Tensor& each : inner) has_copied |= enforce_new(call, each);
    if (has_copied) result = wrap(wrapper->unflatten(std::move(inner)));
    return has_copied;
  }
  const bool is_shared =
      std::any_of(call.operands.begin(), call.operands.end(),
                  [&](const Tensor& operand) { return lies_in(result, operand); });
  if (is_shared) result = result.clone();
  return is_shared;
}

// Storing is a `copy`, which must not come back to a wrapper that has just answered one.
void store(const Call& call, bool is_from_wrapper, const Tensor& result, const Tensor& target) {
  check_fits(*spec_of(result), target);
  const bool would_repeat = is_from_wrapper && call.op.name() == "copy";
  require(!would_repeat || wrapper_of(target) == nullptr,
          "a wrapper must answer `copy` by writing to its inner tensors, or by returning `out`");
  target.copy_(would_repeat ? unwrapped(result) : result);
}

}  // namespace

Tensors intercept(Call& call) {
  const Schema& schema = call.args.schema();
  const Tensor base = schema.is_view() && call.out.empty() ? call.operands[0] : Tensor();
  const auto out = call.out;
  const bool asks_wrapper = this_thread_modes.depth == 0;
  SmallVector<std::uint64_t, 4> versions;
  if (asks_wrapper) {
    for (const Tensor& target : out) versions.push_back(version_of(target));
  }
  Tensors results = ask_handler(call);
  check_count(schema, results);
  const ModeDepth below(asks_wrapper ? 0 : this_thread_modes.depth - 1);
  for (Tensor& result : results) {
    if (base.defined()) {
      enforce_view(call, base, result);
    } else if (out.empty()) {
      enforce_new(call, result);
    }
  }
  require(out.empty() || out.size() == results.size(),
          "there are {} results, but 'out' has {} tensors", results.size(), out.size());
  for (std::size_t i = 0; i < out.size(); ++i) {
    if (&results[i].impl() == &out[i].impl()) continue;
    require(!schema.is_view(),
            "it changes its argument's shape in place, so a mode or a wrapper must return that");
    // A wrapper may write to inner tensors, and answer with another wrapper around them.
    const bool is_stored =
        asks_wrapper && version_of(out[i]) != versions[i] && shares_memory(results[i], out[i]);
    if (!is_stored) store(call, asks_wrapper, results[i], out[i]);
    results[i] = out[i];
  }
  return results;
}

}  // namespace tessera
