#include "src/compile/lead.h"

#include <tessera/autograd.h>
#include <tessera/extend/local_call.h>

#include "src/array/kernels/elementwise.h"
#include "src/compile/grouping.h"
#include "src/layout/hash.h"
#include "src/ops/epilogue.h"
#include "strategies/catalog.h"

// The op `fused_after` takes the lead's operands, the domain, and the other sources of the pass. It
// gives the results of the pass, and then the lead's if that is kept.
namespace tessera::compiler {
namespace {

struct LedPass : Body {
  LedPass(const Call& lead, std::shared_ptr<const Pass> pass, int source, DType dtype, bool is_kept)
      : op(lead.op),
        args(lead.args),
        operand_count(static_cast<int>(lead.operands.size())),
        pass(std::move(pass)),
        source(source),
        dtype(dtype) {
    results = this->pass->results;
    if (is_kept) results.push_back(dtype);
    decltype(Plan::key) key = {this->pass->hash, std::uint64_t(source), results.size()};
    args.append_key(key);
    for (const char letter : op.name()) key.push_back(letter);
    hash = mix_all(0, key);
  }

  const Op& op;
  Arguments args;
  int operand_count;
  std::shared_ptr<const Pass> pass;
  // The source of the pass that is the lead's result.
  int source;
  DType dtype;
};

const LedPass& led_pass_of(const Arguments& args) {
  return static_cast<const LedPass&>(*args.body());
}

// The lead's own rule, without the splits that would leave its result unfinished.
void fused_after_rule(const Arguments& args, Rule& rule) {
  const LedPass& led = led_pass_of(args);
  const Rule own = led.op.declaration().apply(
      led.args, {rule.inputs.begin(), rule.inputs.begin() + led.operand_count});
  const Shape& domain = own.outputs[0].shape;
  for (const DType dtype : led.results) rule.output(domain, dtype);
  rule.flops = own.flops;
  for (const Factor& given : own.all_factors) {
    if (given.outputs.empty()) continue;
    const Factor::Member& made = given.outputs[0];
    Factor& factor = rule.factor(given.name, given.size);
    factor.inputs = given.inputs;
    for (int operand = led.operand_count; operand < std::ssize(rule.inputs); ++operand) {
      const Shape& shape = rule.inputs[operand]->shape;
      const int dim = made.dim - (domain.rank() - shape.rank());
      if (dim >= 0 && shape[dim] == domain[made.dim]) factor.input(operand, dim, made.mapping);
    }
    for (int output = 0; output < std::ssize(led.results); ++output)
      factor.output(output, made.dim, made.mapping);
  }
}

class PassAsEpilogue final : public kernels::Epilogue {
 public:
  PassAsEpilogue(const LedPass& led, const LocalCall& call, const Array& made,
                 std::span<const Scalar> scalars)
      : pass_(*led.pass),
        made_(made.data()),
        scalars_(scalars),
        window_{call.output_spec().shape, call.output_box().start} {
    for (const Pass::Window& load : pass_.loads) {
      const int operand = led.operand_count + load.tensor + (load.tensor < led.source ? 1 : 0);
      arrays_.push_back(load.tensor == led.source ? made : *call.inputs()[operand]);
    }
    for (const Pass::Window& store : pass_.stores) arrays_.push_back(call.output(store.tensor));
  }

  kernels::OnBlock claim(const Shape& shape) override {
    if (reads_positions(*pass_.program)) return {};
    Arrays seen;
    for (const Array& array : arrays_) {
      std::optional<Array> view = array.broadcast_to(arrays_.back().shape()).view(shape);
      if (!view) return {};
      seen.push_back(*std::move(view));
    }
    is_claimed_ = true;
    const auto other = std::find_if(seen.begin(), seen.end(), [&](const Array& array) {
      return array.data() != made_ && array.is_contiguous();
    });
    if (other != seen.end()) wanted = *other;
    return [this, seen = std::move(seen)](const Box& block) {
      Arrays cropped;
      for (const Array& array : seen) cropped.push_back(array.crop(block));
      map(cropped, nullptr);
    };
  }

  void finish() const {
    if (!is_claimed_) map(arrays_, &window_);
  }

 private:
  // The loads, then the stores.
  using Arrays = SmallVector<Array, 8>;

  void map(const Arrays& arrays, const kernels::Window* window) const {
    SmallVector<const Array*, 8> pointers;
    for (const Array& array : arrays) pointers.push_back(&array);
    const ArrayList all = pointers;
    const std::size_t loads = pass_.loads.size();
    kernels::map({*pass_.program, all.subspan(loads), {all.first(loads), scalars_, window}});
  }

  const Pass& pass_;
  const std::byte* made_;
  std::span<const Scalar> scalars_;
  kernels::Window window_;
  Arrays arrays_;
  bool is_claimed_ = false;
};

// The last result of the lead's dtype: its own if it is kept, or else one that overwrites it.
Array room_for_lead(const LedPass& led, const LocalCall& call) {
  for (int index = static_cast<int>(led.results.size()) - 1; index >= 0; --index) {
    if (led.results[index] == led.dtype) return call.output(index);
  }
  return {call.output().shape(), led.dtype, call.output().device()};
}

void fused_after_kernel(const Arguments& args, LocalCall& call) {
  const LedPass& led = led_pass_of(args);
  const Array made = room_for_lead(led, call);
  const Array* const output = &made;
  LocalCall own(led.args, call.plan(), call.inputs().first(led.operand_count), {&output, 1}, 0);
  PassAsEpilogue epilogue(led, call, made, args.numbers());
  KernelWithEpilogue::of(led.op)->run(led.args, own, &epilogue);
  epilogue.finish();
}

const bool declared = [] {
  declare(
      "fused_after(Tensor[] operands, Like like, Tensor[] inputs, Scalar[] scalars, Body body) -> "
      "Tensor[]",
      "", fused_after_rule);
  return true;
}();

const Op& kFusedAfter = implement("fused_after", {.kernel = fused_after_kernel});

// Whether a pass covers just the elements of its domain, and stores them row-major.
bool can_follow(const Pass& pass, const Tensor& domain, std::span<const Tensor> sources) {
  const Shape& shape = domain.shape();
  for (const Tensor& source : sources) {
    for (int dim = 0; dim < shape.rank(); ++dim) {
      if (is_windowed(source.shape(), shape, dim)) return false;
    }
  }
  return !pass.reduction && domain.impl().strides.empty() &&
         pass.stores.size() == pass.outputs.size() &&
         std::all_of(pass.outputs.begin(), pass.outputs.end(),
                     [&](const Pass::Result& output) { return output.shape == shape; });
}

}  // namespace

Lead::Lead(Call& call, Spec result, bool is_kept)
    : call_(call), result_(like(std::move(result))), is_kept_(is_kept) {
  result_.impl().promise.by = this;
}

std::optional<Tensors> Lead::run_with(const std::shared_ptr<const Pass>& pass, const Tensor& domain,
                                      std::span<const Tensor> sources,
                                      std::span<const Scalar> scalars) {
  const auto owed = std::find_if(sources.begin(), sources.end(), [](const Tensor& source) {
    return source.impl().promise.by != nullptr;
  });
  const auto* lead =
      owed != sources.end() ? dynamic_cast<const Lead*>(owed->impl().promise.by) : nullptr;
  if (lead == nullptr || owed->shape() != domain.shape() || owed->layout() != domain.layout() ||
      !can_follow(*pass, domain, sources))
    return std::nullopt;
  Tensors others;
  for (const Tensor& source : sources) {
    if (&source != &*owed) others.push_back(source);
  }

  const std::shared_ptr<const Body> body = std::make_shared<const LedPass>(
      lead->call_, pass, static_cast<int>(owed - sources.begin()), owed->dtype(), lead->is_kept_);
  Tensors results = kFusedAfter.all(std::span<const Tensor>(lead->call_.operands), domain,
                                    std::span<const Tensor>(others), scalars, body);
  if (lead->is_kept_) {
    lead->deliver(results.back());
    results.pop_back();
  }
  return results;
}

void Lead::run(std::string_view /*cause*/) {
  const NoGrad no_grad;
  deliver(dispatch(call_)[0]);
}

void Lead::deliver(const Tensor& made) const {
  made.impl().edge = result_.impl().edge;
  result_.impl() = made.impl();
}

}  // namespace tessera::compiler
