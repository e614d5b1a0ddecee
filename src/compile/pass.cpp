#include "src/compile/pass.h"

#include <tessera/autograd.h>
#include <tessera/compile.h>
#include <tessera/extend/local_call.h>

#include <atomic>
#include <cmath>

#include "src/array/elementwise.h"
#include "src/compile/lead.h"
#include "src/layout/hash.h"
#include "strategies/catalog.h"

namespace tessera::compiler {
namespace {

using expr::Expr;
using expr::Exprs;

// The first operand is the domain.
constexpr int kFirstSource = 1;

constinit std::atomic<std::int64_t> programs_built = 0;

// Equal programs become one, so that each device lowers it once. An entry lasts as long as some
// pass has it.
std::shared_ptr<const expr::Program> shared(std::shared_ptr<const expr::Program> program) {
  static std::mutex mutex;
  static auto& known = *new std::unordered_map<std::uint64_t, std::weak_ptr<const expr::Program>>;
  const std::lock_guard lock(mutex);
  std::weak_ptr<const expr::Program>& entry = known[program->hash()];
  if (auto equal = entry.lock()) return equal;
  entry = program;
  if (++programs_built % 256 == 0)
    std::erase_if(known, [](const auto& each) { return each.second.expired(); });
  return program;
}

template <class T>
int find_or_add(std::vector<T>& items, const T& item) {
  const auto index = std::find(items.begin(), items.end(), item) - items.begin();
  if (index == std::ssize(items)) items.push_back(item);
  return static_cast<int>(index);
}

const Pass& pass_of(const Arguments& args) { return static_cast<const Pass&>(*args.body()); }

void fused_rule(const Arguments& args, Rule& rule) {
  const Pass& pass = pass_of(args);
  const Shape& domain = rule.inputs[0]->shape;
  for (std::size_t i = 0; i < pass.outputs.size(); ++i)
    rule.output(pass.outputs[i].shape, pass.results[i], pass.reduction ? -1 : 0);
  int dropped = 0;
  for (int dim = 0; dim < domain.rank(); ++dim) {
    bool stays_whole = false;
    for (const Spec& input : rule.inputs) stays_whole |= is_windowed(input->shape, domain, dim);
    for (const Pass::Result& output : pass.outputs)
      stays_whole |= !pass.reduction && is_windowed(output.shape, domain, dim);
    const bool is_reduced = pass.reduction && pass.reduction->is_reduced[dim];
    if (is_reduced && pass.outputs[0].shape.rank() < domain.rank()) ++dropped;
    if (stays_whole) continue;

    Factor& factor = rule.factor(fmt::format("dim {}", dim), domain[dim]);
    for (int operand = 0; operand < std::ssize(rule.inputs); ++operand) {
      const Shape& shape = rule.inputs[operand]->shape;
      const int own = dim - (domain.rank() - shape.rank());
      if (own >= 0 && shape[own] == domain[dim]) factor.input(operand, own);
    }
    if (is_reduced) {
      const std::optional<double>& order = pass.reduction->order;
      factor.reduces(order ? Placement(NormPartial(*order)) : Partial(pass.reduction->reduce));
    }
    for (int output = 0; output < std::ssize(pass.outputs) && !is_reduced; ++output)
      factor.output(output, dim - dropped);
  }
}

// What the walk covers of `array`, which is this rank's part of a tensor of shape `whole`.
Array window_of(Array array, const Shape& whole, const Shape& domain, const Dims& start) {
  for (int dim = 0; dim < domain.rank(); ++dim) {
    if (is_windowed(whole, domain, dim))
      array = array.narrow(dim - (domain.rank() - whole.rank()), start[dim], domain[dim]);
  }
  return array;
}

// The largest of no magnitudes is 0.
void take_root(const Array& norms, const Array& totals, double order) {
  const double power = order == 0 || std::isinf(order) ? 1 : 1 / order;
  evaluate({&norms}, {&totals}, {power}, f64, [](const Exprs& in) -> Exprs {
    return {where(in[1] == 0.5, sqrt(in[0]), pow(max(in[0], 0), in[1]))};
  });
}

void fused_kernel(const Arguments& args, LocalCall& call) {
  const Pass& pass = pass_of(args);
  const Shape& domain = call.spec(0).shape;
  SmallVector<Array, 12> arrays;
  for (const Pass::Window& load : pass.loads) {
    const int operand = kFirstSource + load.tensor;
    arrays.push_back(
        window_of(*call.inputs()[operand], call.spec(operand).shape, domain, load.start));
  }
  for (std::size_t i = 0; i < pass.stores.size() && !pass.reduction; ++i) {
    const Pass::Window& store = pass.stores[i];
    arrays.push_back(window_of(call.output(store.tensor), pass.outputs[store.tensor].shape, domain,
                               store.start));
  }
  SmallVector<const Array*, 16> pointers;
  for (const Array& array : arrays) pointers.push_back(&array);
  const ArrayList all = pointers;
  const kernels::Window window{domain, call.box(0).start};
  const kernels::Feed feed{all.first(pass.loads.size()), args.numbers(), &window};

  if (!pass.reduction) {
    for (int i = 0; i < std::ssize(pass.outputs); ++i) {
      if (pass.outputs[i].has_gaps) fill(call.output(i), 0);
    }
    return kernels::map({*pass.program, all.subspan(pass.loads.size()), feed});
  }
  Shape kept = call.box(0).shape;
  for (int dim = 0; dim < kept.rank(); ++dim) {
    if (pass.reduction->is_reduced[dim]) kept[dim] = 1;
  }
  const Array result = *call.output().view(kept);
  const std::optional<double>& order = pass.reduction->order;
  const Array total = order ? Array(kept, f64, result.device()) : result;
  kernels::fold({*pass.program, total, call.box(0).shape, feed, pass.reduction->reduce,
                 pass.reduction->divisor});
  if (order) take_root(result, total, *order);
}

const bool declared = [] {
  declare("fused(Like like, Tensor[] inputs, Scalar[] scalars, Body body) -> Tensor[]", "",
          fused_rule);
  return true;
}();

const Op& kFused = implement("fused", {.kernel = fused_kernel, .is_elementwise = true});

std::uint64_t hash_of(const Pass& pass) {
  std::uint64_t hash = mix_all(pass.program->hash(), pass.results);
  for (const Pass::Window& load : pass.loads) hash = mix_all(mix(hash, load.tensor), load.start);
  for (const Pass::Window& store : pass.stores)
    hash = mix_all(mix(hash, store.tensor), store.start);
  for (const Pass::Result& output : pass.outputs) hash = mix_all(hash, output.shape);
  if (!pass.reduction) return hash;
  if (pass.reduction->order) hash = mix(hash, std::bit_cast<std::uint64_t>(*pass.reduction->order));
  return mix_all(mix(hash, static_cast<int>(pass.reduction->reduce)), pass.reduction->is_reduced);
}

}  // namespace

bool is_windowed(const Shape& shape, const Shape& domain, int dim) {
  const int own = dim - (domain.rank() - shape.rank());
  return own >= 0 && shape[own] != 1 && shape[own] != domain[dim];
}

Tensors run_pass(const std::shared_ptr<const Pass>& pass, const Tensor& domain,
                 std::span<const Tensor> sources, std::span<const Scalar> scalars, const Out& out) {
  const NoGrad no_grad;
  if (auto results = Lead::run_with(pass, domain, sources, scalars)) return *std::move(results);
  return kFused.all(domain, sources, scalars, std::shared_ptr<const Body>(pass), out);
}

Expr PassBuilder::load(int source, const Dims& start, DType dtype) {
  return graph_.load(find_or_add(offered_, {source, start}), dtype);
}

Exprs PassBuilder::call(const expr::Program& program, const Exprs& arrays, int first_scalar) {
  std::vector<Expr> values;
  values.reserve(program.nodes().size());
  for (expr::Node node : program.nodes()) {
    for (int& arg : node.args) arg = arg < 0 ? arg : values[arg].id();
    if (node.prim == expr::Prim::scalar) node.slot += first_scalar;
    if (node.prim == expr::Prim::mul) {
      // This drops a factor that has turned out to be 1.
      values.push_back(Expr(graph_, node.args[0]) * Expr(graph_, node.args[1]));
    } else {
      values.push_back(node.prim == expr::Prim::load ? arrays[node.slot] : graph_.add(node));
    }
  }
  Exprs results;
  for (const expr::Result& result : program.results()) results.push_back(values[result.node]);
  return results;
}

int PassBuilder::add_output(Pass::Result result, DType dtype) {
  pass_.outputs.push_back(std::move(result));
  pass_.results.push_back(dtype);
  return static_cast<int>(pass_.outputs.size()) - 1;
}

void PassBuilder::store(int output, const Dims& start, Expr value) {
  pass_.stores.push_back({output, start});
  stored_.push_back(value);
}

std::shared_ptr<const Pass> PassBuilder::finish() {
  std::vector<DType> dtypes;
  for (const Pass::Window& store : pass_.stores)
    dtypes.push_back(pass_.reduction ? stored_[0].type() : pass_.results[store.tensor]);
  const std::shared_ptr<const expr::Program> pruned = graph_.finish(stored_, dtypes);
  std::vector<expr::Node> nodes = pruned->nodes();
  for (expr::Node& node : nodes) {
    if (node.prim != expr::Prim::load) continue;
    const Pass::Window& window =
        offered_[std::exchange(node.slot, static_cast<int>(pass_.loads.size()))];
    pass_.loads.push_back({find_or_add(pass_.sources, window.tensor), window.start});
  }
  pass_.program =
      shared(std::make_shared<const expr::Program>(std::move(nodes), pruned->results()));
  pass_.hash = hash_of(pass_);
  return std::make_shared<const Pass>(std::move(pass_));
}

}  // namespace tessera::compiler

std::int64_t tessera::fused_programs_built() { return compiler::programs_built; }
