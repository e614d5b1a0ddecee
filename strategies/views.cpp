#include "strategies/views.h"

#include <numeric>

#include "strategies/catalog.h"

namespace tessera {
namespace {

constexpr std::int64_t kMaxPieces = 1 << 20;

std::string dim_name(int dim) { return fmt::format("dim {}", dim); }

// Where a rank holds one position at most of a group's first factor, which has `outer` positions,
// another axis may cut inside that position. The group starts at dimensions `in` and `out`.
void declare_inner_factor(Rule& rule, int in, int out, std::int64_t outer) {
  const auto inside = [&](const Shape& shape, int dim) {
    std::int64_t size = shape[dim] / outer;
    while (size == 1) size = shape[++dim];
    return std::pair(dim, size);
  };
  const auto [from_dim, from_size] = inside(rule.inputs[0]->shape, in);
  const auto [to_dim, to_size] = inside(rule.outputs[0].shape, out);
  const std::int64_t shared = std::gcd(from_size, to_size);
  if (shared == 1) return;
  rule.factor("inside " + dim_name(in), shared)
      .input(0, from_dim, {.scale = from_size / shared})
      .output(0, to_dim, {.scale = to_size / shared});
}

// Dimensions fall into groups of equal product. A rank's part stays a box if only the first of a
// group is cut, at a multiple of what the two first dimensions do not share.
void regroup(Rule& rule, const Shape& to) {
  const TensorSpec& input = *rule.inputs[0];
  const Shape& from = input.shape;
  rule.output(to, input.dtype);
  rule.passes_any({0});
  if (input.numel() == 0) return;
  for (int in = 0, out = 0; in < from.rank();) {
    const bool out_is_unit = out < to.rank() && to[out] == 1;
    if (from[in] == 1 && !out_is_unit) {
      // A rank holds all or nothing of it, which any dimension can say.
      for (int dim = 0; dim < to.rank() && input.layout.split_of(in) != nullptr; ++dim) {
        rule.factor(dim_name(in), 1).input(0, in).output(0, dim, {.scale = to[dim]});
      }
      ++in;
    } else if (from[in] != 1 && out_is_unit) {
      ++out;
    } else {
      const std::int64_t shared = std::gcd(from[in], to[out]);
      if (shared > 1 || out_is_unit) {
        rule.factor(dim_name(in), shared)
            .input(0, in, {.scale = from[in] / shared})
            .output(0, out, {.scale = to[out] / shared});
      }
      if (shared > 1 && from[in] != to[out]) declare_inner_factor(rule, in, out, shared);
      for (std::int64_t taken = from[in++], given = to[out++]; taken != given;) {
        taken < given ? taken *= from[in++] : given *= to[out++];
      }
    }
  }
}

void reshape_rule(const Arguments& args, Rule& rule) {
  const TensorSpec& input = rule.input("input");
  const Shape asked = args.integers("shape");
  Shape shape = asked;
  std::int64_t* unknown = std::find(shape.begin(), shape.end(), -1);
  if (unknown != shape.end()) *unknown = 1;
  require(std::all_of(shape.begin(), shape.end(), [](std::int64_t size) { return size >= 0; }),
          "shape {} may have one size of -1, and no other negative one", asked);
  const std::int64_t known = make_spec(shape, input.dtype, {})->numel();
  if (unknown != shape.end()) {
    require(known > 0, "the -1 in shape {} could be any size", asked);
    *unknown = input.numel() / known;
  }
  require(shape.numel() == input.numel(), "shape {} has {} elements, which do not fit shape {}",
          input.shape, input.numel(), asked);
  regroup(rule, shape);
}

void flatten_rule(const Arguments& args, Rule& rule) {
  const Shape& from = rule.input("input").shape;
  const int first = wrap_dim(args.integer("start_dim"), from.rank());
  const int last = wrap_dim(args.integer("end_dim"), from.rank());
  require(first <= last, "start_dim {} comes after end_dim {}", first, last);
  Shape shape(from.begin(), from.begin() + first);
  shape.push_back(1);
  for (int dim = first; dim < from.rank(); ++dim) {
    dim <= last ? void(shape.back() *= from[dim]) : shape.push_back(from[dim]);
  }
  regroup(rule, shape);
}

void squeeze_rule(const Arguments& args, Rule& rule) {
  const Shape& from = rule.input("input").shape;
  const std::vector<bool> is_listed = listed_dims(args, "dim", from.rank());
  Shape shape;
  for (int dim = 0; dim < from.rank(); ++dim) {
    if (!is_listed[dim] || from[dim] != 1) shape.push_back(from[dim]);
  }
  regroup(rule, shape);
}

void unsqueeze_rule(const Arguments& args, Rule& rule) {
  Shape shape = rule.input("input").shape;
  shape.insert(shape.begin() + wrap_dim(args.integer("dim"), shape.rank() + 1), 1);
  regroup(rule, shape);
}

void permute_rule(const Arguments& args, Rule& rule) {
  const TensorSpec& input = rule.input("input");
  Shape shape;
  for (const std::int64_t dim : permutation_of(args, input.rank())) {
    rule.factor(dim_name(int(dim)), input.shape[dim]).input(0, int(dim)).output(0, shape.rank());
    shape.push_back(input.shape[dim]);
  }
  rule.output(shape, input.dtype);
  rule.passes_any({0});
}

void expand_rule(const Arguments& args, Rule& rule) {
  const TensorSpec& input = rule.input("input");
  const Shape asked = args.integers("size");
  Shape shape = asked;
  const int added = shape.rank() - input.rank();
  require(added >= 0, "shape {} has more dimensions than {}", input.shape, asked);
  for (int dim = 0; dim < input.rank(); ++dim) {
    std::int64_t& size = shape[added + dim];
    if (size == -1) size = input.shape[dim];
    require(size == input.shape[dim] || input.shape[dim] == 1,
            "shape {} does not expand to {}: only sizes of 1 can grow", input.shape, asked);
  }
  rule.output(shape, input.dtype);
  rule.broadcast_factors();
  rule.passes_any({0});
}

// `length` in steps of `step`, rounded up without overflow.
std::int64_t count_steps(std::int64_t length, std::int64_t step) {
  return length <= 0 ? 0 : (length - 1) / step + 1;
}

std::int64_t piece_size(const Arguments& args, std::int64_t size) {
  if (args.has("chunks")) {
    require(args.integer("chunks") > 0, "chunks must be at least 1, got {}",
            args.integer("chunks"));
    return count_steps(size, args.integer("chunks"));
  }
  const std::int64_t given = args.integer("split_size");
  require(given > 0 || (given == 0 && size == 0), "split_size must be at least 1, got {}", given);
  return given;
}

std::int64_t count_pieces(const Arguments& args, std::int64_t size) {
  if (args.has("split_sizes")) {
    const Dims sizes = args.integers("split_sizes");
    const bool each_fits = std::all_of(
        sizes.begin(), sizes.end(), [&](std::int64_t part) { return part >= 0 && part <= size; });
    require(each_fits && !sizes.empty() &&
                std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}) == size,
            "split_sizes {} do not add up to the dimension's size, {}", sizes, size);
    return sizes.rank();
  }
  if (!args.has("chunks") && !args.has("split_size")) return 1;
  const std::int64_t each = piece_size(args, size);
  if (size > 0) return count_steps(size, each);
  return args.has("chunks") ? args.integer("chunks") : 1;
}

int sliced_dim(const Arguments& args, const Shape& shape) {
  require(shape.rank() > 0, "a 0-d tensor has no dimension to take from");
  return wrap_dim(args.integer("dim"), shape.rank());
}

// A factor for each dimension of `shape`, which operand 0 has.
std::vector<Factor*> factor_each_dim(Rule& rule, const Shape& shape) {
  std::vector<Factor*> factors;
  factors.reserve(shape.size());
  for (int dim = 0; dim < shape.rank(); ++dim)
    factors.push_back(&rule.factor(dim_name(dim), shape[dim]));
  return factors;
}

Mapping mapping_of(const Piece& piece, int dim) {
  return dim == piece.dim ? Mapping{.offset = piece.start, .step = piece.step} : Mapping{};
}

void pieces_rule(const Arguments& args, Rule& rule) {
  const TensorSpec& input = rule.input("input");
  const std::int64_t count = count_pieces(args, input.shape[sliced_dim(args, input.shape)]);
  require(count <= kMaxPieces, "{} pieces are more than the limit of {}", count, kMaxPieces);
  const std::vector<Factor*> factors = factor_each_dim(rule, input.shape);
  for (int dim = 0; dim < input.rank(); ++dim) factors[dim]->input(0, dim);
  for (int index = 0; index < count; ++index) {
    const Piece piece = piece_of(args, input.shape, index);
    Shape shape = input.shape;
    shape[piece.dim] = piece.length;
    rule.output(shape, input.dtype);
    for (int dim = 0; dim < input.rank(); ++dim)
      factors[dim]->output(index, dim, mapping_of(piece, dim));
  }
  rule.passes_any({0});
}

// Along a sharded dimension, the rank that has the position holds the value and the others zeros.
void select_rule(const Arguments& args, Rule& rule) {
  const TensorSpec& input = rule.input("input");
  const int selected = piece_of(args, input.shape, 0).dim;
  Shape shape;
  for (int dim = 0; dim < input.rank(); ++dim) {
    Factor& factor = rule.factor(dim_name(dim), input.shape[dim]).input(0, dim);
    if (dim == selected) {
      factor.reduces(Partial(input.dtype == boolean ? Reduce::any : Reduce::sum));
    } else {
      factor.output(0, shape.rank());
      shape.push_back(input.shape[dim]);
    }
  }
  rule.output(shape, input.dtype);
  rule.passes_any({0});
}

void unslice_rule(const Arguments& args, Rule& rule) {
  const Shape& shape = rule.input("like").shape;
  const Piece piece{.dim = int(args.integer("dim")),
                    .start = args.integer("start"),
                    .step = args.integer("step")};
  rule.output(shape, rule.input("piece").dtype);
  const std::vector<Factor*> factors = factor_each_dim(rule, shape);
  for (int dim = 0; dim < shape.rank(); ++dim) {
    factors[dim]->input(0, dim, mapping_of(piece, dim)).input(1, dim).output(0, dim);
  }
  rule.passes(Partial(), {0});
}

void cat_rule(const Arguments& args, Rule& rule) {
  std::vector<int> joined;
  DType dtype = boolean;
  for (int operand = 0; operand < std::ssize(rule.inputs); ++operand) {
    const TensorSpec& input = *rule.inputs[operand];
    require(input.rank() > 0, "tensor {} is 0-d, so it has no dimension to join along: use `stack`",
            operand);
    dtype = promote(dtype, input.dtype);
    if (!is_placeholder(input.shape)) joined.push_back(operand);
  }
  if (joined.empty()) {
    rule.output({0}, dtype);
    return;
  }
  Shape shape = rule.inputs[joined[0]]->shape;
  const int along = wrap_dim(args.integer("dim"), shape.rank());
  const std::vector<Factor*> factors = factor_each_dim(rule, shape);
  std::int64_t length = 0;
  bool has_one_dtype = true;
  for (const int operand : joined) {
    const TensorSpec& input = *rule.inputs[operand];
    if (input.rank() == shape.rank()) shape[along] = input.shape[along];
    require(input.shape == shape, "shapes {} and {} may differ only in dimension {}",
            rule.inputs[joined[0]]->shape, input.shape, along);
    for (int dim = 0; dim < shape.rank(); ++dim)
      factors[dim]->input(operand, dim, {.offset = dim == along ? length : 0});
    length += shape[along];
    has_one_dtype &= input.dtype == dtype;
  }
  factors[along]->size = shape[along] = length;
  rule.output(shape, dtype);
  for (int dim = 0; dim < shape.rank(); ++dim) factors[dim]->output(0, dim);
  if (has_one_dtype) rule.passes_any(joined);
}

const bool declared = [] {
  constexpr std::string_view kRegroups =
      "A view, if of the dimensions that merge or split only the first is sharded, between whole "
      "rows of the result. Pending reductions pass.";
  constexpr std::string_view kAlwaysView = "A view under any layout. Pending reductions pass.";
  constexpr std::string_view kSlices =
      "A view under any layout; along a sharded dimension each rank keeps what it has. Pending "
      "reductions pass.";
  constexpr std::string_view kJoins =
      "Any other dimension may be sharded. Pending reductions pass.";
  declare("reshape(Tensor(a) input, int[] shape) -> Tensor(a)", kRegroups, reshape_rule);
  declare("flatten(Tensor(a) input, int start_dim=0, int end_dim=-1) -> Tensor(a)", kRegroups,
          flatten_rule);
  declare("squeeze(Tensor(a) input, int[]? dim=null) -> Tensor(a)", kRegroups, squeeze_rule);
  declare("unsqueeze(Tensor(a) input, int dim) -> Tensor(a)", kAlwaysView, unsqueeze_rule);
  declare("transpose(Tensor(a) input, int dim0, int dim1) -> Tensor(a)", kAlwaysView, permute_rule);
  declare("permute(Tensor(a) input, int[] dims) -> Tensor(a)", kAlwaysView, permute_rule);
  declare("expand(Tensor(a) input, int[] size) -> Tensor(a)",
          "A view, unless a dimension that grows is sharded. Pending reductions pass.",
          expand_rule);
  declare("narrow(Tensor(a) input, int dim, int start, int length) -> Tensor(a)", kSlices,
          pieces_rule);
  declare(
      "slice(Tensor(a) input, int dim, int? start=null, int? end=null, int step=1) -> Tensor(a)",
      kSlices, pieces_rule);
  declare("chunk(Tensor(a) input, int chunks, int dim=0) -> Tensor(a)[]", kSlices, pieces_rule);
  declare("split(Tensor(a) input, int split_size, int dim=0) -> Tensor(a)[]", kSlices, pieces_rule);
  declare("split_with_sizes(Tensor(a) input, int[] split_sizes, int dim=0) -> Tensor(a)[]", kSlices,
          pieces_rule);
  declare("select(Tensor(a) input, int dim, int index) -> Tensor(a)",
          "A view. Along a sharded dimension it is a copy, and a pending sum of one rank's value "
          "and zeros.",
          select_rule);
  declare("unslice(Tensor piece, Like like, int dim, int start, int step) -> Tensor", "",
          unslice_rule);
  declare("cat(Tensor[] tensors, int dim=0) -> Tensor", kJoins, cat_rule);
  declare("stack(Tensor[] tensors, int dim=0) -> Tensor",
          "`unsqueeze`, then `cat`: any dimension may be sharded. Pending reductions pass.",
          nullptr);
  return true;
}();

}  // namespace

Piece piece_of(const Arguments& args, const Shape& shape, int index) {
  const int dim = sliced_dim(args, shape);
  const std::int64_t size = shape[dim];
  const auto from_front = [&](std::int64_t position) {
    return position < 0 ? position + size : position;
  };
  if (args.has("length")) {
    const std::int64_t start = from_front(args.integer("start"));
    const std::int64_t length = args.integer("length");
    require(start >= 0 && start <= size && length >= 0 && length <= size - start,
            "{} elements from {} do not lie within dimension {} of shape {}", length,
            args.integer("start"), dim, shape);
    return {dim, start, length};
  }
  if (args.has("index")) {
    const std::int64_t position = from_front(args.integer("index"));
    require(position >= 0 && position < size,
            "index {} is out of range for dimension {} of shape {}", args.integer("index"), dim,
            shape);
    return {dim, position, 1};
  }
  if (args.has("step")) {
    const auto bound = [&](std::string_view name, std::int64_t otherwise) {
      return args.has(name) ? std::clamp<std::int64_t>(from_front(args.integer(name)), 0, size)
                            : otherwise;
    };
    const std::int64_t step = args.integer("step");
    require(step > 0, "step must be at least 1, got {}", step);
    const std::int64_t start = bound("start", 0);
    return {dim, start, count_steps(bound("end", size) - start, step), step};
  }
  if (args.has("split_sizes")) {
    const std::span<const Scalar> sizes = args.numbers("split_sizes");
    std::int64_t start = 0;
    for (const Scalar before : sizes.first(index)) start += before.as<std::int64_t>();
    return {dim, start, sizes[index].as<std::int64_t>()};
  }
  const std::int64_t each = piece_size(args, size);
  return {dim, index * each, std::min(each, size - index * each)};
}

Dims permutation_of(const Arguments& args, int rank) {
  Dims order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (!args.has("dims")) {
    const int first = wrap_dim(args.integer("dim0"), rank);
    const int second = wrap_dim(args.integer("dim1"), rank);
    if (first != second) std::swap(order[first], order[second]);
    return order;
  }
  Dims dims = args.integers("dims");
  for (std::int64_t& dim : dims) dim = wrap_dim(dim, rank);
  require(std::is_permutation(dims.begin(), dims.end(), order.begin(), order.end()),
          "{} is not an order of {} dimensions", args.integers("dims"), rank);
  return dims;
}

}  // namespace tessera
